// Queued saves or loads. A request may wait for a disk or a server, so each runs on a thread of its
// queue, and its Transfer ends when that thread has finished it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <limits>
#include <set>
#include <thread>

#include "core/portable.hpp"
#include "widelane/store.hpp"

namespace widelane::storage {

class RequestQueue {
 public:
  /// It is given the parts with a stream of the thread's own.
  using Work = std::function<void(std::span<const PagedPrefix>)>;

  /// Requests start in order, and up to `most_threads` run at once. `verb` names them.
  RequestQueue(const char* verb, std::size_t most_threads);
  ~RequestQueue();

  /// `work` runs once the parts' stream has done what is queued on it now.
  Transfer push(std::vector<PagedPrefix> parts, Work work);
  [[nodiscard]] bool empty() const;
  /// Waits for the requests that are queued now. Returns false if the time `until` came first.
  bool drain(double until = std::numeric_limits<double>::infinity());
  /// Whether a request has failed, or been given up, since the last call.
  bool take_failure() { return has_failed_.exchange(false); }
  /// Interrupts the requests that are queued now, and waits until they have failed or ended.
  void abandon();
  /// Waits for every request, and ends the threads.
  void close();

 private:
  struct Request;

  void serve();
  void run(Request& request) const;
  [[nodiscard]] bool have_ended_before(u64 number) const {
    return unfinished_.empty() || *unfinished_.begin() >= number;
  }

  const char* verb_;
  std::size_t most_threads_;
  mutable std::mutex mutex_;
  std::condition_variable pushed_, ended_;
  std::deque<std::unique_ptr<Request>> waiting_;
  /// The numbers of the requests that wait or run.
  std::set<u64> unfinished_;
  u64 next_number_ = 0;
  std::atomic<u64> abandoned_before_ = 0;
  std::atomic<bool> has_failed_ = false;
  bool is_closing_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace widelane::storage
