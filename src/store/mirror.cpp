#include "store/mirror.hpp"

#include <unordered_map>

#include "core/units.hpp"
#include "store/state.hpp"

namespace widelane {
namespace storage {
namespace {

/// One update on the wire. If the change's id is zero, its `bytes` are the level's measured speed
/// in bytes a second.
struct Update {
  u64 level;
  Tier::Change change;
};

/// Stands in for a memory tier of other processes. It knows which chunks they hold, but has no
/// data.
class Mirror final : public Tier {
 public:
  explicit Mirror(Kind kind) : kind_(kind) {}

  [[nodiscard]] Kind kind() const override { return kind_; }
  [[nodiscard]] std::string place() const override { return "other processes"; }
  u64 capacity() override { return 0; }

  std::vector<std::optional<Entry>> find(std::span<const Name> names) override {
    const std::scoped_lock lock(mutex_);
    std::vector<std::optional<Entry>> found(names.size());
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (const auto held = chunks_.find(names[i].id.low); held != chunks_.end())
        found[i] = Entry{names[i], held->second.bytes};
    }
    return found;
  }

  void apply(const Change& change) {
    const std::scoped_lock lock(mutex_);
    if (change.bytes > 0) {
      chunks_[change.name.id.low] = change;
    } else {
      chunks_.erase(change.name.id.low);
    }
  }

  /// The mirror can drop these at once, because the processes that hold the chunks read the same
  /// clear log before their next lookup.
  void forget(std::span<const ClearRecord> records) override {
    const std::scoped_lock lock(mutex_);
    std::erase_if(chunks_, [&](const auto& held) {
      return covers(records, held.second.name.owner, held.second.model_name);
    });
  }

  void read(std::span<const Entry>, ReadProgress&, const Deliver&) override { refuse(); }
  Put put(const ChunkPtr&) override { refuse(); }
  void erase(std::span<const Entry>) override { refuse(); }
  void list(const std::function<void(const Entry&)>&) override { refuse(); }
  void touch(std::span<const Name>, bool) override {}

 private:
  [[noreturn]] static void refuse() { throw Error("its chunks are in other processes"); }

  Kind kind_;
  std::mutex mutex_;
  std::unordered_map<u64, Change> chunks_;
};

}  // namespace

std::unique_ptr<Tier> open_mirrored_tier(std::string_view spec, double timeout) {
  const std::string kind = fold_case(spec.substr(0, spec.find(':')));
  if (kind != "ram" && kind != "gpu") return open_tier(spec, timeout);
  return std::make_unique<Mirror>(kind == "ram" ? Tier::Kind::kRam : Tier::Kind::kGpu);
}

}  // namespace storage

using namespace storage;

std::string Store::take_tier_updates() {
  std::vector<Update> updates;
  for (u64 index = 0; Level& level : state().levels) {
    for (const Tier::Change& change : level.tier->take_changes())
      updates.push_back({index, change});
    if (const auto speed = level.observed.take_if_fresh())
      updates.push_back({index, {{}, static_cast<u64>(*speed) + 1}});
    ++index;
  }
  return {reinterpret_cast<const char*>(updates.data()), updates.size() * sizeof(Update)};
}

void Store::apply_tier_updates(std::string_view updates) {
  std::deque<Level>& levels = state().levels;
  if (updates.size() % sizeof(Update) != 0)
    throw Error("the updates are not a whole result of take_tier_updates()");
  for (; !updates.empty(); updates.remove_prefix(sizeof(Update))) {
    const auto [index, change] = widelane::load<Update>(updates.data());
    if (index >= levels.size()) throw Error("the updates are from a store with other tiers");
    if (change.name.id == Id{}) {
      levels[index].observed.observe(static_cast<double>(change.bytes));
    } else if (auto* mirror = dynamic_cast<Mirror*>(levels[index].tier.get())) {
      mirror->apply(change);
    }
  }
}

}  // namespace widelane
