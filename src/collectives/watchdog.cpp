#include "collectives/watchdog.hpp"

#include "core/clock.hpp"

namespace widelane::collectives {
namespace {

constexpr double kSecondsBetweenLooks = 10e-3;
// After a failure, thousands of waits may be queued, and each takes one look to end.
constexpr double kSecondsWhileDraining = 10e-6;

}  // namespace

Watchdog::~Watchdog() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  stopping_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void Watchdog::watch(Wait& wait, std::vector<PeerFlag> flags) {
  const std::lock_guard lock(mutex_);
  watched_.push_back({wait, std::move(flags), now()});
  if (!thread_.joinable()) thread_ = std::thread([this] { run(); });
}

void Watchdog::run() {
  std::unique_lock lock(mutex_);
  for (double draining_until = 0; !is_stopping_;) {
    group_.note_exits();  // Direct kernels rely on this too.
    for (Watched& watched : watched_) {
      if (examine(watched)) draining_until = now() + 1;
    }
    stopping_.wait_for(
        lock, Seconds(now() < draining_until ? kSecondsWhileDraining : kSecondsBetweenLooks));
  }
}

bool Watchdog::examine(Watched& watched) {
  Wait& wait = watched.wait;
  if (acquire(wait.is_new) != 0) {
    std::atomic_ref(wait.is_new).store(0);
    watched.since = now();
  }
  const u32 marker = acquire(wait.marker);
  if (marker == 0) return false;
  const u32 wanted = marker == kVacancy ? 0 : marker;
  if (!group_.has_failed()) {
    group_.inspect(watched.flags, wanted, now() - watched.since, [&] {
      // The round may just have ended. Its flags and its marker are cleared at once, but the two
      // writes can arrive in either order.
      std::this_thread::sleep_for(Seconds(kSecondsBetweenLooks));
      return acquire(wait.marker) == marker && acquire(wait.is_new) == 0;
    });
    return group_.has_failed();
  }
  for (const PeerFlag& flag : watched.flags) release(*flag.word, wanted);
  return true;
}

}  // namespace widelane::collectives
