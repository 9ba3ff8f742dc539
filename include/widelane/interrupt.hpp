// Ending a blocking call of a Store or a Communicator early, on Ctrl-C or when a request is
// cancelled:
//
//   const InterruptScope scope([&] {
//     if (is_cancelled) throw_interrupted();
//   });
//   store.flush();  // Throws Interrupted soon after `is_cancelled` is set.
//
// The store remains usable afterwards, and its queued writes go on. A communicator fails.
#pragma once

#include <exception>
#include <functional>

#include "widelane/error.hpp"

namespace widelane {

/// Thrown out of the call that was interrupted. It deliberately does not derive from
/// std::exception, so that no handler on the way mistakes it for a tier's fault.
struct WIDELANE_API Interrupted {
  /// What was given to throw_interrupted(), for the caller to rethrow. It may be null.
  std::exception_ptr cause{};
};

[[noreturn]] WIDELANE_API void throw_interrupted(std::exception_ptr cause = {});

/// Runs the check of this thread's innermost InterruptScope, if there is one and it is due. It is
/// cheap enough to call in every round of a loop that waits.
WIDELANE_API void check_interrupt();

/// While it lives, the library's waits and long loops on this thread call `check` about every 50
/// ms. To end the call, `check` calls throw_interrupted(). Scopes nest, and only the innermost
/// counts.
class WIDELANE_API InterruptScope {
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

}  // namespace widelane
