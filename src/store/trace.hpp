// Requests as Mooncake's published traces have them: JSON Lines, with an id for each block of
// tokens.
#pragma once

#include <filesystem>
#include <vector>

#include "store/keys.hpp"

namespace widelane::storage {

struct Request {
  double seconds;
  std::int64_t tokens;
  /// Each stands for its block and all those before it.
  std::vector<Id> blocks;
};

/// In order of time. The file may have 1 GiB.
std::vector<Request> read_trace(const std::filesystem::path& path, std::int64_t block_tokens);

}  // namespace widelane::storage
