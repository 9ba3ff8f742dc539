// Chunks in RAM, which is pinned if they came from a GPU or went to one, or in a GPU's memory.
#include <map>
#include <ranges>
#include <utility>

#include "link/pages.hpp"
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

  void read(std::span<const Entry> entries, Transfer& transfer, const Deliver& deliver) override {
    for (std::size_t i = 0; i < entries.size() && !transfer.is_cancelled; ++i) {
      transfer.received += entries[i].bytes;
      deliver(i, {entries[i].held});
    }
  }

  Put put(const ChunkPtr& chunk) override {
    const Label& label = chunk->label();
    // One at a time, so that the copy to a GPU can follow the evictions without holding up a find.
    const std::scoped_lock turn(putting_);
    {
      const std::scoped_lock lock(mutex_);
      if (index_.find(label.id()) != nullptr) return Put::kPresent;
      const auto victims = index_.victims_for(label.parent, chunk->size());
      if (!victims) return Put::kDeclined;
      for (const Id victim : *victims) remove(victim);
      count_evictions(*victims);
    }
    // Only the host reads a note.
    ChunkPtr own = device_.is_cuda() && !label.id().is_note() ? on_gpu(*chunk) : chunk;
    const std::scoped_lock lock(mutex_);
    chunks_[label.id()] = std::move(own);
    index_.add(label.id(), label.parent, label.owner, chunk->size(), index_.is_back(label.id()));
    if (changes_) changes_->emplace_back(label.id(), chunk->size());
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

 private:
  [[nodiscard]] Entry entry_of(const Index::Item& item) const {
    return {{item.id, item.owner}, item.bytes, 0, chunks_.at(item.id)};
  }

  void remove(Id id) {
    index_.erase(id);
    chunks_.erase(id);
    if (changes_) changes_->emplace_back(id, 0);
  }

  [[nodiscard]] ChunkPtr on_gpu(const Chunk& chunk) const {
    PagedFrames frames;
    for (const auto& frame : chunk.frames())
      frames.emplace_back(copy_to_gpu(std::get<Frame>(frame), device_));
    return std::make_shared<Chunk>(chunk.label(), chunk.model_name(), std::move(frames),
                                   chunk.state());
  }

  Device device_;
  std::mutex putting_;
  std::mutex mutex_;
  Index index_;
  std::map<Id, ChunkPtr> chunks_;
  std::optional<Changes> changes_;
};

}  // namespace

std::unique_ptr<Tier> memory_tier(u64 capacity, Device device) {
  return std::make_unique<MemoryTier>(capacity, device);
}

}  // namespace widelane::storage
