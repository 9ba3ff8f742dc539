// Writes in the background: a thread for each tier, under one cap on what waits.
#pragma once

#include <condition_variable>
#include <deque>
#include <limits>
#include <map>
#include <thread>

#include "store/counters.hpp"
#include "store/tier.hpp"

namespace widelane::storage {

/// Puts a chunk into the tier `name` at once, and counts it. Returns false after a fault.
bool write_chunk(Tier& tier, const std::string& name, const ChunkPtr& chunk, Counters& counters);

class Writer {
 public:
  Writer(Tier& tier, std::string name, Counters& counters);
  /// Finishes what is queued.
  ~Writer();

  void put(ChunkPtr chunk, std::shared_ptr<const void> reservation);
  /// Dropped if the tier is far behind.
  void touch(std::vector<Name> names, bool is_reuse);
  /// Queues a sync of the tier.
  void sync();
  /// Waits for what has been queued so far. Returns false if the time `until` came first.
  bool drain(double until = std::numeric_limits<double>::infinity());
  /// Whether a put or a sync has failed since the last call.
  bool take_failure() { return has_failed_.exchange(false); }
  /// Drops these chunks from the queue, and interrupts the write of one.
  void withdraw(const std::function<bool(const Chunk&)>& is_unwanted);
  /// Waits for a write that withdraw() has interrupted, which may still reach the tier.
  void await_withdrawn();
  /// Withdraws all that is queued. Chunks among it are a fault.
  void abandon();
  [[nodiscard]] bool has_chunks() const;
  /// A chunk that waits here is as good as stored.
  [[nodiscard]] ChunkPtr waiting(Id id) const;

 private:
  struct Task {
    ChunkPtr chunk{};
    std::shared_ptr<const void> reservation{};
    std::vector<Name> touched{};
    bool is_reuse = false;
    bool is_sync = false;
  };

  void push(Task task);
  /// Returns how many chunks it dropped.
  std::size_t drop(const std::function<bool(const Task&)>& is_unwanted);
  void serve();
  bool execute(const Task& task);

  Tier& tier_;
  std::string name_;
  Counters& counters_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  std::map<Id, ChunkPtr> waiting_;
  u64 finished_ = 0;
  std::atomic<bool> has_failed_{false};
  /// Of the first task, which the thread may be carrying out.
  std::atomic<bool> is_withdrawn_{false};
  bool is_closing_ = false;
  std::thread thread_;
};

/// Bytes that may wait to be written.
class WriteBudget {
 public:
  explicit WriteBudget(u64 bytes) : cap_(bytes) {}

  /// Held until the result is dropped. One chunk may pass the cap alone. Null if there is no room,
  /// and it is not to wait.
  std::shared_ptr<const void> reserve(u64 bytes, bool waits);

 private:
  u64 cap_;
  u64 held_ = 0;
  std::mutex mutex_;
  std::condition_variable freed_;
};

}  // namespace widelane::storage
