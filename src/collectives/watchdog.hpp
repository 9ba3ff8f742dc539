// The deadline of a stream's waits. A stream that waits for a flag uses no SM, but cannot give up
// by itself. So a thread watches those waits, fails the communicator when one has become hopeless,
// and from then on ends each wait by writing the flag. The thread makes no CUDA call, since one
// could block behind the very stream that it has to free.
#pragma once

#include <condition_variable>
#include <list>
#include <thread>

#include "collectives/group.hpp"

namespace widelane::collectives {

class Watchdog {
 public:
  explicit Watchdog(Group& group) : group_(group) {}
  ~Watchdog();
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  /// From now on watches `wait`, which announces that a stream waits for `flags`. The first
  /// call starts the thread.
  void watch(Wait& wait, std::vector<PeerFlag> flags);

 private:
  struct Watched {
    Wait& wait;
    std::vector<PeerFlag> flags;
    double since;
  };

  void run();
  /// Returns whether a stream may be waiting in a communicator that has failed.
  bool examine(Watched& watched);

  Group& group_;
  std::mutex mutex_;
  std::condition_variable stopping_;
  bool is_stopping_ = false;
  std::list<Watched> watched_;
  std::thread thread_;
};

}  // namespace widelane::collectives
