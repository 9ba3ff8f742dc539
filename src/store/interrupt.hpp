// Ends a thread's wait from outside: on Ctrl-C in Python, or when a write is given up.
#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>

#include "core/clock.hpp"

namespace widelane::storage {

inline constexpr double kSecondsBetweenChecks = 0.05;

/// It is not a std::exception, so that nothing takes it for a tier's fault.
struct Interrupted {
  /// What the caller is to get, if anything.
  std::exception_ptr cause{};
};

[[noreturn]] void throw_interrupted(std::exception_ptr cause = {});

/// While it lives, this thread's waits and long loops call `check`, which may throw Interrupted.
class InterruptScope {
 public:
  explicit InterruptScope(std::function<void()> check);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  friend void check_interrupt();

  std::function<void()> check_;
  double due_;
  InterruptScope* outer_;
};

/// Runs the innermost scope's check, if that is due.
void check_interrupt();

/// The check runs without the lock, since a signal's handler may call the store.
template <class Condition>
void wait_interruptibly(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                        const Condition& is_over) {
  while (!changed.wait_for(lock, Seconds(kSecondsBetweenChecks), is_over)) {
    lock.unlock();
    check_interrupt();
    lock.lock();
  }
}

}  // namespace widelane::storage
