// A tier in RAM or in a GPU's memory. A chunk in RAM that came from a GPU, or was read for one,
// stays pinned for as long as the pinned pool can spare the memory.
#include <map>
#include <ranges>
#include <utility>

#include "link/pages.hpp"
#include "link/pinned_pool.hpp"
#include "store/index.hpp"
#include "store/tier.hpp"

namespace widelane::storage {
namespace {

class MemoryTier final : public Tier {
 public:
  MemoryTier(u64 capacity, Device device) : device_(device), index_(capacity) {}

  [[nodiscard]] Kind kind() const override { return device_.is_cuda() ? Kind::kGpu : Kind::kRam; }
  [[nodiscard]] std::string place() const override { return name_of(device_); }
  u64 capacity() override { return index_.capacity(); }

  std::vector<std::optional<Entry>> find(std::span<const Name> names) override {
    const std::scoped_lock lock(mutex_);
    std::vector<std::optional<Entry>> found(names.size());
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (const Index::Item* item = index_.find(names[i].id)) found[i] = entry_of(*item);
    }
    return found;
  }

  void read(std::span<const Entry> entries, ReadProgress& progress,
            const Deliver& deliver) override {
    for (std::size_t i = 0; i < entries.size() && !progress.is_cancelled; ++i) {
      progress.received += entries[i].bytes;
      deliver(i, {entries[i].held});
    }
  }

  Put put(const ChunkPtr& chunk) override {
    const Label& label = chunk->label();
    // Puts are serialised by a mutex of their own. That keeps the evicted space free during the
    // copy to a GPU, without holding `mutex_` and blocking lookups.
    const std::scoped_lock put_lock(put_mutex_);
    {
      const std::scoped_lock lock(mutex_);
      if (index_.find(label.id()) != nullptr) return Put::kPresent;
      const auto victims = index_.victims_for(label.parent, chunk->size());
      if (!victims) return Put::kDeclined;
      for (const Id victim : *victims) remove(victim);
      count_evictions(*victims);
    }
    // A note stays in host memory even in a GPU tier, since only the host reads it.
    ChunkPtr own = device_.is_cuda() && !label.id().is_note() ? on_gpu(*chunk) : chunk;
    const std::scoped_lock lock(mutex_);
    chunks_[label.id()] = std::move(own);
    index_.add(label.id(), label.parent, label.owner, chunk->size(),
               index_.was_evicted_recently(label.id()));
    if (changes_)
      changes_->push_back(
          {{label.id(), label.owner}, chunk->size(), model_tag(chunk->model_name())});
    return Put::kStored;
  }

  void touch(std::span<const Name> names, bool is_reuse) override {
    const std::scoped_lock lock(mutex_);
    for (const Name& name : names | std::views::reverse) index_.touch(name.id, is_reuse);
  }

  void erase(std::span<const Entry> entries) override {
    const std::scoped_lock lock(mutex_);
    for (const Entry& entry : entries) remove(entry.name.id);
  }

  void list(const std::function<void(const Entry&)>& visit) override {
    const std::scoped_lock lock(mutex_);
    index_.for_each([&](const Index::Item& item) { visit(entry_of(item)); });
  }

  Changes take_changes() override {
    const std::scoped_lock lock(mutex_);
    return std::exchange(changes_, Changes()).value_or(Changes());
  }

  void forget(std::span<const ClearRecord> records) override {
    const std::scoped_lock lock(put_mutex_, mutex_);
    std::vector<Id> ids;
    for (const auto& [id, chunk] : chunks_) {
      if (covers(records, *chunk)) ids.push_back(id);
    }
    for (const Id id : ids) remove(id);
  }

 private:
  /// Copies the oldest pinned chunks to pageable memory, until about `bytes` have moved. Returns
  /// whether any chunk was pinned.
  bool unpin(u64 bytes) {
    if (device_.is_cuda()) return false;
    const std::scoped_lock lock(mutex_);
    u64 moved = 0;
    index_.for_each([&](const Index::Item& item) {
      if (moved >= bytes) return;
      ChunkPtr& chunk = chunks_.at(item.id);
      if (!chunk->is_pinned()) return;
      chunk = chunk->pageable_copy();
      moved += item.bytes;
    });
    return moved > 0;
  }

  [[nodiscard]] Entry entry_of(const Index::Item& item) const {
    return {{item.id, item.owner}, item.bytes, 0, chunks_.at(item.id)};
  }

  void remove(Id id) {
    index_.erase(id);
    chunks_.erase(id);
    if (changes_) changes_->push_back({{id, {}}});
  }

  [[nodiscard]] ChunkPtr on_gpu(const Chunk& chunk) const {
    PagedFrames frames;
    for (const auto& frame : chunk.frames())
      frames.emplace_back(copy_to_gpu(std::get<Frame>(frame), device_));
    return std::make_shared<Chunk>(chunk.label(), chunk.model_name(), std::move(frames),
                                   chunk.state());
  }

  Device device_;
  std::mutex put_mutex_;
  std::mutex mutex_;
  Index index_;
  std::map<Id, ChunkPtr> chunks_;
  std::optional<Changes> changes_;
  PinnedReclaimer reclaimer_{[this](std::size_t bytes) { return unpin(bytes); }};
};

}  // namespace

std::unique_ptr<Tier> memory_tier(u64 capacity, Device device) {
  return std::make_unique<MemoryTier>(capacity, device);
}

}  // namespace widelane::storage
