// Everything of Widelane's that reads bytes which it did not write in this process.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "inputs.hpp"
#include "repairs.hpp"
#include "widelane/tensor.hpp"

namespace widelane::fuzzing {

struct Parser {
  std::string name;
  Seeds seeds;
  /// Goes as far as a user's call would. It may throw a widelane::Error, and nothing else.
  std::function<void(const Bytes&)> read;
  std::function<void(Mutant)> repair = [](Mutant) {};
  /// For what a GPU can read too. It returns the bytes that must be the same everywhere.
  std::function<Bytes(const Bytes&, Device)> decode{};
};

const std::vector<Parser>& parsers();
/// The part of parsers() that belongs to the planner.
std::vector<Parser> planner_parsers();

}  // namespace widelane::fuzzing
