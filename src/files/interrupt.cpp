#include "files/interrupt.hpp"

#include <atomic>

#include "widelane/error.hpp"

namespace widelane::files {
namespace {

std::atomic<bool> interrupted{false};
static_assert(std::atomic<bool>::is_always_lock_free);

}  // namespace

void interrupt() { interrupted = true; }

void check_interrupt() {
  if (interrupted) throw Error("interrupted");
}

}  // namespace widelane::files
