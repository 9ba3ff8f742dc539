// Reads requests in the format of Mooncake's published traces: JSON Lines, with an id for each
// block of tokens.
#pragma once

#include <filesystem>
#include <vector>

#include "store/keys.hpp"

namespace widelane::storage {

struct Request {
  double seconds;
  std::int64_t tokens;
  /// Each id is a chained hash of its block and all those before it.
  std::vector<Id> blocks;
};

/// Returns the requests sorted by time. The file may be up to 1 GiB long.
std::vector<Request> read_trace(const std::filesystem::path& path, std::int64_t block_tokens);

}  // namespace widelane::storage
