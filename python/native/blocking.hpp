// Calls that may wait for a long time.
#pragma once

#include <nanobind/nanobind.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "widelane/interrupt.hpp"

namespace widelane::python {

inline void run_signal_handlers() {
  // Python runs them only on its main thread.
  if (syscall(SYS_gettid) != getpid()) return;
  const nanobind::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0)
    throw_interrupted(std::make_exception_ptr(nanobind::python_error()));
}

/// Lets other threads run during a call that may wait, and lets Ctrl-C end it.
struct InterruptibleWithoutGil {
  nanobind::gil_scoped_release release;
  InterruptScope scope{run_signal_handlers};
};

using Blocking = nanobind::call_guard<InterruptibleWithoutGil>;

}  // namespace widelane::python
