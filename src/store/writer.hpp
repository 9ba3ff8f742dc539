// Write-behind for disks and pools. Each has a queue and a thread, and one budget limits the bytes
// in all the queues.
#pragma once

#include <condition_variable>
#include <deque>
#include <limits>
#include <map>
#include <thread>

#include "store/counters.hpp"
#include "store/tier.hpp"

namespace widelane::storage {

/// Writes a chunk to the tier synchronously, and counts it under `name`. Returns false after a
/// fault.
bool write_chunk(Tier& tier, const std::string& name, const ChunkPtr& chunk, Counters& counters);

class Writer {
 public:
  Writer(Tier& tier, std::string name, Counters& counters);
  /// Waits for the queued tasks to finish.
  ~Writer();

  void put(ChunkPtr chunk, std::shared_ptr<const void> reservation);
  /// Queues a touch, unless the queue is already long. A lost touch only affects the order of
  /// eviction.
  void touch(std::vector<Name> names, bool is_reuse);
  /// Queues a sync of the tier.
  void sync();
  /// Waits for the tasks that are queued now. Returns false if the time `until` came first.
  bool drain(double until = std::numeric_limits<double>::infinity());
  /// Whether a put or a sync has failed since the last call.
  bool take_failure() { return has_failed_.exchange(false); }
  /// Removes the matching chunks from the queue, and interrupts the write in progress if it
  /// matches.
  void withdraw(const std::function<bool(const Chunk&)>& is_unwanted);
  /// Waits for a write that withdraw() has interrupted, which may still reach the tier.
  void await_withdrawn();
  /// Withdraws every queued task, and reports a fault if any of them was a chunk.
  void abandon();
  [[nodiscard]] bool has_chunks() const;
  /// Returns the queued chunk with this id, or null. Lookups treat a queued chunk as stored.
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
  /// Whether the front task, which the thread may be executing, has been withdrawn.
  std::atomic<bool> is_withdrawn_{false};
  bool is_closing_ = false;
  std::thread thread_;
};

/// Limits the bytes of the chunks that wait to be written.
class WriteBudget {
 public:
  explicit WriteBudget(u64 bytes) : cap_(bytes) {}

  /// Reserves `bytes` until the result is destroyed. A chunk larger than the budget is admitted
  /// when nothing else is reserved. If the budget is full, the call blocks if `waits` is set, and
  /// otherwise returns null.
  std::shared_ptr<const void> reserve(u64 bytes, bool waits);

 private:
  u64 cap_;
  u64 held_ = 0;
  std::mutex mutex_;
  std::condition_variable freed_;
};

}  // namespace widelane::storage
