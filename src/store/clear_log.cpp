#include "store/clear_log.hpp"

#include <algorithm>
#include <random>

namespace widelane::storage {

std::string encode_clear_records(std::set<u64> models, u64 tenant) {
  if (models.empty()) models.insert(0);
  std::random_device entropy;
  std::string records;
  for (const u64 model : models) {
    const ClearRecord record{std::uniform_int_distribution<u64>()(entropy), model, tenant};
    records.append(reinterpret_cast<const char*>(&record), sizeof record);
  }
  return records;
}

bool covers(std::span<const ClearRecord> records, const Owner& owner, u64 name) {
  return std::ranges::any_of(records, [&](const ClearRecord& each) {
    return (each.tenant == 0 || each.tenant == owner.tenant) &&
           (each.model == 0 || each.model == owner.model || each.model == name);
  });
}

bool covers(std::span<const ClearRecord> records, const Chunk& chunk) {
  return covers(records, chunk.label().owner, model_tag(chunk.model_name()));
}

std::vector<ClearRecord> ClearLogReader::take_fresh(std::string_view log) {
  // Records are aligned to the log's end, so that a damaged length does not misalign the records
  // that are appended later.
  log.remove_prefix(log.size() % sizeof(ClearRecord));
  std::vector<ClearRecord> fresh;
  for (std::size_t at = 0; at < log.size(); at += sizeof(ClearRecord)) {
    const auto record = load<ClearRecord>(&log[at]);
    if (!seen_.insert(record.stamp).second) continue;
    const bool follows_a_cut = at == 0 && log.size() >= kKeptLogBytes;
    fresh.push_back(follows_a_cut ? ClearRecord{} : record);
  }
  return fresh;
}

}  // namespace widelane::storage
