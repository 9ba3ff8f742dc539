// Store's maintenance calls, which go through all that the tiers hold: stats, verify and clear.
#include <algorithm>
#include <set>

#include "core/json.hpp"
#include "core/units.hpp"
#include "store/state.hpp"

namespace widelane {
namespace {

using namespace storage;

constexpr std::size_t kReadAtOnce = 256;

/// The tags of every id and name that the selection's models may be stored under.
std::set<u64> model_tags(const Selection& selection) {
  std::vector<std::string_view> models(selection.model_aliases.begin(),
                                       selection.model_aliases.end());
  if (selection.model) models.emplace_back(*selection.model);
  std::set<u64> tags;
  for (const std::string_view model : models) {
    if (const auto shown = from_hex<u64>(model)) tags.insert(*shown);
    // A hub's name has the form publisher/model, so every suffix after a slash is tried as well.
    for (std::size_t at = 0; at <= model.size(); ++at) {
      if (at == 0 || model[at - 1] == '/') tags.insert(model_tag(model.substr(at)));
    }
  }
  return tags;
}

/// The entries of one tier that match a selection.
class TierListing {
 public:
  TierListing(Level& level, const Selection& selection)
      : level_(level), selection_(selection), models_(model_tags(selection)) {
    if (level.writer) level.writer->drain();
    level.tier->list([&](const Entry& entry) { entries_.push_back(entry); });
    for (const Entry& entry : entries_) samples_[entry.name.owner.model].push_back(entry);
    std::erase_if(entries_, [&](const Entry& entry) { return !takes(entry.name.owner); });
  }

  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }

  bool takes(const Owner& owner) {
    if (selection_.tenant && tenant_tag(*selection_.tenant) != owner.tenant) return false;
    if (models_.empty() || models_.contains(owner.model)) return true;
    const std::string& name = name_of(owner.model);
    return !name.empty() && models_.contains(model_tag(name));
  }

  /// Returns the model's name, which it reads from the first of that model's chunks that is
  /// undamaged.
  const std::string& name_of(u64 model) {
    const auto [known, is_new] = names_.try_emplace(model);
    if (!is_new) return known->second;
    bool is_found = false;
    for (const Entry& entry : samples_[model]) {
      ReadProgress progress;
      level_.tier->read({&entry, 1}, progress, [&](std::size_t, const ReadResult& result) {
        is_found = result.chunk != nullptr;
        if (!result.damage.empty()) damaged_.insert(entry.name.id);
        if (is_found) known->second = result.chunk->model_name();
      });
      if (is_found) break;
    }
    return known->second;
  }

  /// The damaged chunks that name_of() met. Reading them made the tier erase them.
  [[nodiscard]] const std::set<Id>& damaged() const { return damaged_; }

  /// Erases the entries, and then appends to the clear log for the processes that may have copies
  /// in memory.
  void clear() const {
    level_.tier->erase(entries_);
    std::set<u64> models = models_;
    // Another process may know the same weights by another name, so the log also gets the tag of
    // each model that was erased.
    for (const Entry& entry : entries_) {
      if (!models_.empty()) models.insert(entry.name.owner.model);
    }
    level_.tier->append_clear_log(encode_clear_records(
        std::move(models), selection_.tenant ? tenant_tag(*selection_.tenant) : 0));
  }

  void repair() {
    level_.tier->repair([&](const Owner& owner) { return takes(owner); });
  }

 private:
  Level& level_;
  const Selection& selection_;
  std::set<u64> models_;
  std::vector<Entry> entries_;
  std::map<u64, std::vector<Entry>> samples_;
  std::map<u64, std::string> names_;
  std::set<Id> damaged_;
};

/// Counts and sizes cover chunks only, and leave out notes.
bool is_chunk(const Entry& entry) { return !entry.name.id.is_note(); }

std::size_t chunks_in(std::span<const Entry> entries) {
  return std::ranges::count_if(entries, is_chunk);
}

u64 bytes_in(std::span<const Entry> entries) {
  u64 bytes = 0;
  for (const Entry& entry : entries) bytes += is_chunk(entry) ? entry.bytes : 0;
  return bytes;
}

Json::Members describe(const Level& level, std::span<const Entry> entries) {
  return {{"tier", level.name},
          {"place", level.tier->place()},
          {"chunks", chunks_in(entries)},
          {"bytes", bytes_in(entries)}};
}

std::string in_words(const Level& level, std::span<const Entry> entries) {
  return level.name + " (" + level.tier->place() + "): " + std::to_string(chunks_in(entries)) +
         (chunks_in(entries) == 1 ? " chunk, " : " chunks, ") + format_bytes(bytes_in(entries));
}

/// Repairs the tier and then lists it, so that the listing includes what an unfinished write or a
/// lost index had hidden.
TierListing repaired_listing(Level& level, const Selection& selection) {
  TierListing(level, selection).repair();
  return {level, selection};
}

}  // namespace

Answer Store::stats(const Selection& selection) {
  state().apply_clear_logs();
  std::string text;
  std::vector<Json> tiers;
  for (Level& level : state().levels) {
    TierListing listing(level, selection);
    std::map<Owner, std::vector<Entry>> by_owner;
    for (const Entry& entry : listing.entries()) {
      if (is_chunk(entry)) by_owner[entry.name.owner].push_back(entry);
    }
    Table table{{"", "Model", "Id", "Tenant", "Chunks", "Size"}};
    std::vector<Json> owners;
    for (const auto& [owner, entries] : by_owner) {
      const std::string& name = listing.name_of(owner.model);
      const bool has_tenant = owner.tenant != tenant_tag("");
      table.push_back({"", name, to_hex(owner.model), has_tenant ? to_hex(owner.tenant) : "none",
                       std::to_string(entries.size()), format_bytes(bytes_in(entries))});
      owners.push_back(Json::object({{"model", name},
                                     {"id", to_hex(owner.model)},
                                     {"tenant", has_tenant ? Json(to_hex(owner.tenant)) : Json()},
                                     {"chunks", entries.size()},
                                     {"bytes", bytes_in(entries)}}));
    }
    const u64 capacity = level.tier->capacity();
    text += in_words(level, listing.entries()) +
            (capacity > 0 ? " of " + format_bytes(capacity) : "") + '\n';
    if (!owners.empty()) text += format_table(table);
    Json::Members fields = describe(level, listing.entries());
    fields.emplace_back("capacity", capacity > 0 ? Json(capacity) : Json());
    fields.emplace_back("models", Json::list(owners));
    tiers.push_back(Json::object(fields));
  }
  return {text, Json::object({{"tiers", Json::list(tiers)}}).text()};
}

Answer Store::verify(const Selection& selection) {
  std::string text;
  std::vector<Json> tiers;
  u64 all_damaged = 0;
  for (Level& level : state().levels) {
    // The repair comes after the reads, because it would drop a missing file from the index without
    // reporting it.
    TierListing listing(level, selection);
    u64 damaged = listing.damaged().size();
    u64 missing = 0;
    for (std::span rest(listing.entries()); !rest.empty();
         rest = rest.subspan(std::min(rest.size(), kReadAtOnce))) {
      ReadProgress progress;
      level.tier->read(rest.first(std::min(rest.size(), kReadAtOnce)), progress,
                       [&](std::size_t i, const ReadResult& result) {
                         if (!result.chunk && !listing.damaged().contains(rest[i].name.id))
                           ++(result.damage.empty() ? missing : damaged);
                       });
    }
    listing.repair();
    all_damaged += damaged;
    text += in_words(level, listing.entries()) + "; " + std::to_string(damaged) + " damaged and " +
            std::to_string(missing) + " incomplete" +
            (damaged + missing > 0 ? ", which are removed\n" : "\n");
    Json::Members fields = describe(level, listing.entries());
    fields.insert(fields.end(), {{"damaged", damaged}, {"incomplete", missing}});
    tiers.push_back(Json::object(fields));
  }
  return {text, Json::object({{"damaged", all_damaged}, {"tiers", Json::list(tiers)}}).text()};
}

Answer Store::clear(const Selection& selection) {
  std::string text;
  std::vector<Json> tiers;
  for (Level& level : state().levels) {
    const TierListing listing = repaired_listing(level, selection);
    listing.clear();
    text += in_words(level, listing.entries()) + ", removed\n";
    tiers.push_back(Json::object(describe(level, listing.entries())));
  }
  return {text, Json::object({{"tiers", Json::list(tiers)}}).text()};
}

}  // namespace widelane
