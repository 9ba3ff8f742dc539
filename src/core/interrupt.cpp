#include "core/interrupt.hpp"

#include <utility>

namespace widelane {
namespace {

thread_local InterruptScope* innermost = nullptr;

}  // namespace

void throw_interrupted(std::exception_ptr cause) {
  throw Interrupted{std::move(cause)};  // NOLINT(bugprone-std-exception-baseclass): see its type.
}

InterruptScope::InterruptScope(std::function<void()> check)
    : check_(std::move(check)),
      due_(now() + kSecondsBetweenChecks),
      outer_(std::exchange(innermost, this)) {}

InterruptScope::~InterruptScope() { innermost = outer_; }

void check_interrupt() {
  if (innermost == nullptr || now() < innermost->due_) return;
  innermost->check_();
  innermost->due_ = now() + kSecondsBetweenChecks;
}

}  // namespace widelane
