// A tier is a place that holds chunks: a GPU, RAM, a disk or a pool. Every method is thread-safe,
// and reports a fault by throwing Error.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>

#include "store/clear_log.hpp"
#include "widelane/pool.hpp"

namespace widelane::storage {

/// What a tier needs to locate a chunk.
struct Name {
  Id id;
  Owner owner;
};

/// A chunk that a lookup found in a tier. It may have been evicted since.
struct Entry {
  Name name;
  u64 bytes = 0;
  /// In a pool, the checksum that identifies the parts of this write of the chunk.
  u64 stamp = 0;
  /// The chunk itself, if it is in memory.
  ChunkPtr held{};
};

/// The outcome of reading one chunk: the chunk, or a description of its damage. If both are empty,
/// the chunk was removed after the lookup.
struct ReadResult {
  ChunkPtr chunk{};
  std::string damage{};
};

class Tier {
 public:
  /// Ordered from the nearest to the farthest.
  enum class Kind { kGpu, kRam, kDisk, kPool };
  enum class Put { kStored, kPresent, kDeclined };
  /// A chunk that was added, or one that was removed if `bytes` is 0.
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
  /// The tier's location for messages. It never contains a password.
  [[nodiscard]] virtual std::string place() const = 0;
  /// The capacity in bytes, or 0 if it is not known.
  virtual u64 capacity() = 0;

  virtual std::vector<std::optional<Entry>> find(std::span<const Name> names) = 0;
  /// Calls `deliver` once for each entry, unless the read throws or is cancelled. The tier erases a
  /// chunk that it finds damaged.
  virtual void read(std::span<const Entry> entries, ReadProgress& progress,
                    const Deliver& deliver) = 0;
  /// A tier may decline a chunk if it lacks the chunk's parent, or would have to evict the parent.
  virtual Put put(const ChunkPtr& chunk) = 0;
  /// Marks chunks as recently used. `names` are in the order of their prefix, and those that the
  /// tier lacks are ignored.
  virtual void touch(std::span<const Name> names, bool is_reuse) = 0;
  virtual void erase(std::span<const Entry> entries) = 0;
  /// Makes earlier puts durable across a loss of power, if the tier can.
  virtual void sync() {}

  virtual void list(const std::function<void(const Entry&)>& visit) = 0;
  /// Rebuilds the tier's own index, and removes the remains of unfinished writes by the owners that
  /// `owners` accepts.
  virtual void repair(const std::function<bool(const Owner&)>& /*owners*/) {}
  /// A memory tier returns its changes since the last call. It records none before the first call.
  virtual Changes take_changes() { return {}; }

  /// A tier that processes share returns its clear log, with the oldest record first.
  virtual std::string read_clear_log() { return {}; }
  virtual void append_clear_log(std::string_view /*records*/) {}
  /// A memory tier drops the chunks that match these records.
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

/// Parses the buffer as the chunk `name`. A FormatError becomes the result's `damage`.
ReadResult parse_result(const Buffer& buffer, const Name& name);

std::unique_ptr<Tier> memory_tier(u64 capacity, Device device);
/// Opens a tier from a spec that Store's constructor takes, such as "ram:2GiB".
std::unique_ptr<Tier> open_tier(std::string_view spec, double timeout);
/// Like open_tier(), but throws for a tier that would start empty: memory, or a folder that holds
/// no store.
std::unique_ptr<Tier> open_existing_tier(std::string_view spec, double timeout);

}  // namespace widelane::storage
