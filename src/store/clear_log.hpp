// The clear log tells other processes to invalidate their memory tiers. Store::clear() appends to a
// short log in each disk or pool that it clears, and a store that has a memory tier reads those
// logs before each request.
#pragma once

#include <set>

#include "store/chunk.hpp"

namespace widelane::storage {

/// One record of the log. A `model` or `tenant` of 0 matches every model or tenant.
struct ClearRecord {
  /// A random number that identifies the record.
  u64 stamp = 0;
  /// The model_tag() of a model, or of its name.
  u64 model = 0;
  u64 tenant = 0;
};

/// Once a log is twice this long, its tier truncates it to this many of its last bytes.
inline constexpr std::size_t kKeptLogBytes = 64 * sizeof(ClearRecord);

/// Serialises one record for each of `models`. An empty set gives one record that matches every
/// model.
std::string encode_clear_records(std::set<u64> models, u64 tenant);

/// Whether any record matches a chunk of this owner. `name` is the model_tag() of the model's name.
bool covers(std::span<const ClearRecord> records, const Owner& owner, u64 name);
bool covers(std::span<const ClearRecord> records, const Chunk& chunk);

/// Remembers which records of one tier's log this process has seen.
class ClearLogReader {
 public:
  /// Returns the records that are new since the last call. If truncation may have removed records
  /// unseen, the result includes one that matches everything.
  std::vector<ClearRecord> take_fresh(std::string_view log);

 private:
  std::set<u64> seen_;
};

}  // namespace widelane::storage
