// Everything of Widelane's that reads bytes which it did not write in this process.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "repairs.hpp"
#include "widelane/tensor.hpp"

namespace widelane::fuzzing {

using Bytes = std::vector<std::byte>;

struct Parser {
  std::string name;
  std::function<std::vector<Bytes>()> seeds;
  /// Goes as far as a user's call would. It may throw a widelane::Error, and nothing else.
  std::function<void(const Bytes&)> read;
  std::function<void(Mutant)> repair = [](Mutant) {};
  /// For what a GPU can read too. It returns the bytes that must be the same everywhere.
  std::function<Bytes(const Bytes&, Device)> decode{};
};

const std::vector<Parser>& parsers();
Bytes contents_of(const std::filesystem::path& path);

}  // namespace widelane::fuzzing
