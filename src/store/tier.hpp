// A place that holds chunks. Any thread may call, and a fault is thrown as an Error.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>

#include "store/clear_log.hpp"

namespace widelane::storage {

struct Name {
  Id id;
  Owner owner;
};

/// A chunk that a tier was seen to hold.
struct Entry {
  Name name;
  u64 bytes = 0;
  /// Which write it was.
  u64 stamp = 0;
  /// The chunk itself, if it is in memory.
  ChunkPtr held{};
};

/// Shared between a read and whoever waits for it.
struct ReadProgress {
  Device destination{};
  std::atomic<u64> received{0};
  std::atomic<bool> is_cancelled{false};
};

/// Neither a chunk nor damage means that it has gone.
struct ReadResult {
  ChunkPtr chunk{};
  std::string damage{};
};

class Tier {
 public:
  /// From the nearest to the farthest.
  enum class Kind { kGpu, kRam, kDisk, kPool };
  enum class Put { kStored, kPresent, kDeclined };
  /// A chunk that has come, or without bytes one that has gone.
  struct Change {
    Name name;
    u64 bytes = 0;
    /// The model_tag() of its model's name.
    u64 model_name = 0;
  };
  using Changes = std::vector<Change>;
  using Deliver = std::function<void(std::size_t index, ReadResult result)>;

  virtual ~Tier() = default;

  [[nodiscard]] virtual Kind kind() const = 0;
  /// For people, and without secrets.
  [[nodiscard]] virtual std::string place() const = 0;
  /// In bytes, or 0 if it is not known.
  virtual u64 capacity() = 0;

  virtual std::vector<std::optional<Entry>> find(std::span<const Name> names) = 0;
  /// Delivers each entry once, unless it throws or is cancelled. A damaged chunk is erased.
  virtual void read(std::span<const Entry> entries, ReadProgress& progress,
                    const Deliver& deliver) = 0;
  /// A tier may decline a chunk whose parent it lacks, or could keep only at that parent's cost.
  virtual Put put(const ChunkPtr& chunk) = 0;
  /// `names` lead from a prefix's first chunk to its last. The tier need not have them.
  virtual void touch(std::span<const Name> names, bool is_reuse) = 0;
  virtual void erase(std::span<const Entry> entries) = 0;
  /// Makes what was put outlast a loss of power, where the tier can.
  virtual void sync() {}

  virtual void list(const std::function<void(const Entry&)>& visit) = 0;
  /// Mends the tier's own records, and removes the leftovers of unfinished writes by `owners`.
  virtual void repair(const std::function<bool(const Owner&)>& /*owners*/) {}
  /// Of a tier in memory: its changes since the last call. The first call starts the record.
  virtual Changes take_changes() { return {}; }

  /// Of a tier that processes share: its records of clears, from the oldest.
  virtual std::string read_clear_log() { return {}; }
  virtual void append_clear_log(std::string_view /*records*/) {}
  /// Of a tier in memory: drops the chunks that these cover.
  virtual void forget(std::span<const ClearRecord> /*records*/) {}

  [[nodiscard]] bool is_memory() const { return kind() <= Kind::kRam; }
  [[nodiscard]] u64 evictions() const { return evictions_; }

 protected:
  void count_evictions(std::span<const Id> ids) {
    for (const Id id : ids) evictions_ += id.is_note() ? 0 : 1;
  }

 private:
  std::atomic<u64> evictions_{0};
};

/// The chunk that these bytes are, or their damage.
ReadResult parse_result(const Buffer& buffer, const Name& name);

std::unique_ptr<Tier> memory_tier(u64 capacity, Device device);
/// From what Store takes.
std::unique_ptr<Tier> open_tier(std::string_view spec, double timeout);
/// Refuses one that would be made empty: memory, or a folder that holds no store.
std::unique_ptr<Tier> open_existing_tier(std::string_view spec, double timeout);

}  // namespace widelane::storage
