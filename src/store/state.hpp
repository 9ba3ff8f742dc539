// The private state of a Store.
#pragma once

#include <sys/types.h>

#include "store/request_queue.hpp"
#include "store/speeds.hpp"
#include "store/writer.hpp"

namespace widelane {
namespace storage {

/// A tier, and what the store keeps for it.
struct Level {
  Level(std::unique_ptr<Tier> own, std::string own_name, Counters& counters);

  /// The read speed in coded bytes a second: the recent measurement, or else an optimistic default.
  [[nodiscard]] double speed() const;

  std::unique_ptr<Tier> tier;
  /// The tier's name in metrics and logs, such as "ram", "disk" or "disk2".
  std::string name;
  MovingAverage observed{30};
  ClearLogReader clear_log;
  /// Null for a memory tier, which is written synchronously.
  std::unique_ptr<Writer> writer;
};

/// A chunk of a hit, and the nearest tier that has it.
struct Piece {
  ChunkKey key;
  Level* level;
  Entry entry;
};

using Opener = std::function<std::unique_ptr<Tier>(std::string_view spec, double timeout)>;

/// Opens a store whose tiers are made by `open`.
Store open_store(std::vector<std::string> specs, StoreOptions options, const Opener& open);

}  // namespace storage

struct Store::Hit::State {
  /// The serial of the store that found it. An address would not do, as a later store may reuse it.
  u64 store;
  std::vector<storage::Piece> pieces;
  std::int64_t tokens;
  /// The store's `clears_applied` when the lookup began.
  u64 clears_applied;
};

struct Store::State {
  using Found = std::vector<std::optional<storage::Entry>>;

  State(std::vector<std::string> specs, StoreOptions given, const storage::Opener& open);
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State();

  /// Looks up the keys in one tier, including the chunks queued for it. Returns nothing if the tier
  /// failed.
  std::optional<Found> find(storage::Level& level, std::span<const storage::ChunkKey> keys);
  /// Writes to a memory tier at once, and queues the write for any other. A null `reservation` is
  /// filled from the write budget. If that is full, the call blocks if `waits` is set, and
  /// otherwise skips the write.
  void put(storage::Level& level, const storage::ChunkPtr& chunk,
           std::shared_ptr<const void>& reservation, bool waits);
  /// Waits for the queued writes of every tier. Returns false if the time `until` came first.
  bool drain(double until = std::numeric_limits<double>::infinity());
  /// Reads the clear log of each disk and pool, and drops newly cleared chunks from the memory
  /// tiers and the write queues. Every request calls it first.
  void apply_clear_logs();
  static void touch(storage::Level& level, std::vector<storage::Name> names, bool is_reuse);
  /// Marks a hit's chunks as reused in every tier.
  void note_reuse(std::span<const storage::Piece> pieces);
  /// Runs `work` on a detached thread. The destructor interrupts such threads and waits for them.
  void start(std::function<void()> work);

  StoreOptions options;
  pid_t process;
  u64 serial;
  storage::Counters counters;
  storage::WriteBudget write_budget;
  /// Ordered from the nearest tier to the farthest.
  std::deque<storage::Level> levels;
  std::atomic<bool> has_lost_a_write{false};
  std::atomic<u64> clears_applied{0};
  storage::RequestQueue saves{"save", 1}, loads{"load", 4};

 private:
  std::atomic<bool> is_closing_{false};
  std::mutex clear_mutex_;
  std::mutex mutex_;
  std::condition_variable ended_;
  std::size_t threads_ = 0;
};

}  // namespace widelane
