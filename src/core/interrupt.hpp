// Waiting on a condition variable in a way that an InterruptScope can end.
#pragma once

#include <condition_variable>
#include <mutex>

#include "core/clock.hpp"
#include "widelane/interrupt.hpp"

namespace widelane {

inline constexpr double kSecondsBetweenChecks = 0.05;

/// Waits until `is_over`. The interrupt check runs without the lock, because it may run a Python
/// signal handler that calls the store.
template <class Condition>
void wait_interruptibly(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                        const Condition& is_over) {
  while (!changed.wait_for(lock, Seconds(kSecondsBetweenChecks), is_over)) {
    lock.unlock();
    check_interrupt();
    lock.lock();
  }
}

}  // namespace widelane
