// The inside of a Store.
#pragma once

#include <sys/types.h>

#include "store/speeds.hpp"
#include "store/writer.hpp"

namespace widelane {
namespace storage {

struct Level {
  Level(std::unique_ptr<Tier> own, std::string own_name, Counters& counters);

  /// In coded bytes a second: as observed lately, or else a hopeful guess.
  [[nodiscard]] double speed() const;

  std::unique_ptr<Tier> tier;
  /// "ram", "disk", "disk2".
  std::string name;
  MovingAverage observed{30};
  ClearLogReader clear_log;
  /// Null for a tier in memory, which is written at once.
  std::unique_ptr<Writer> writer;
};

/// A chunk of a hit, and the nearest tier that has it.
struct Piece {
  ChunkKey key;
  Level* level;
  Entry entry;
};

/// One of the process's streams, which are made once and kept. It goes back when the result is
/// dropped. For the host, it is the default.
std::shared_ptr<const Stream> borrow_stream(Device device);

using Opener = std::function<std::unique_ptr<Tier>(std::string_view spec, double timeout)>;

/// A store whose tiers come from `open`.
Store open_store(std::vector<std::string> specs, StoreOptions options, const Opener& open);

}  // namespace storage

struct Store::Hit::State {
  u64 store;  ///< Its serial, as a later store may get the same address.
  std::vector<storage::Piece> pieces;
  std::int64_t tokens;
  u64 clears_applied;  ///< The store's count, when the lookup began.
};

struct Store::State {
  using Found = std::vector<std::optional<storage::Entry>>;

  State(std::vector<std::string> specs, StoreOptions given, const storage::Opener& open);
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State();

  /// Empty after a fault. Chunks that wait to be written count.
  std::optional<Found> find(storage::Level& level, std::span<const storage::ChunkKey> keys);
  /// In the background, unless the tier is in memory. Without a reservation, one is taken.
  void put(storage::Level& level, const storage::ChunkPtr& chunk,
           std::shared_ptr<const void>& reservation, bool waits);
  /// Waits for what is queued for every tier. Returns false if the time `until` came first.
  bool drain(double until = std::numeric_limits<double>::infinity());
  /// Gives up the writes that are left after so long, or when the wait is interrupted.
  void finish_writes(double seconds);
  /// Drops from memory, and from the queues, what has been cleared from a disk or a pool since the
  /// last call. Every request starts with it.
  void apply_clear_logs();
  static void touch(storage::Level& level, std::vector<storage::Name> names, bool is_reuse);
  /// Marks a hit's chunks as wanted again, in each tier that may hold them.
  void note_reuse(std::span<const storage::Piece> pieces);
  /// On a thread that the store waits for only when it closes.
  void start(std::function<void()> work);

  StoreOptions options;
  pid_t process;
  u64 serial;
  storage::Counters counters;
  storage::WriteBudget write_budget;
  /// From the nearest.
  std::deque<storage::Level> levels;
  std::atomic<bool> has_lost_a_write{false};
  std::atomic<u64> clears_applied{0};

 private:
  std::atomic<bool> is_closing_{false};
  std::mutex clear_mutex_;
  std::mutex mutex_;
  std::condition_variable ended_;
  std::size_t threads_ = 0;
};

}  // namespace widelane
