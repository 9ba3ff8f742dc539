// How a clear reaches the memory of other processes. It adds to a short log in each disk or pool
// that it clears, and a store with a tier in memory reads those logs before each request.
#pragma once

#include <set>

#include "store/chunk.hpp"

namespace widelane::storage {

/// A record of the log. A tag of 0 stands for all.
struct ClearRecord {
  /// Random, to tell the record from every other.
  u64 stamp = 0;
  /// The model_tag() of a model, or of its name.
  u64 model = 0;
  u64 tenant = 0;
};

/// A tier cuts its log to this end of it, once it is twice as long.
inline constexpr std::size_t kKeptLogBytes = 64 * sizeof(ClearRecord);

/// A record for each of `models`, or one for all if there are none.
std::string encode_clear_records(std::set<u64> models, u64 tenant);

/// `name` is the model_tag() of the model's name.
bool covers(std::span<const ClearRecord> records, const Owner& owner, u64 name);
bool covers(std::span<const ClearRecord> records, const Chunk& chunk);

/// Follows one tier's log.
class ClearLogReader {
 public:
  /// The records that it has not seen before. If some may have been cut off unseen, the result
  /// covers everything.
  std::vector<ClearRecord> take_fresh(std::string_view log);

 private:
  std::set<u64> seen_;
};

}  // namespace widelane::storage
