// Python objects that a transfer keeps alive. The progress thread must never wait for the GIL, so
// it only lists the objects that it drops, and a thread that has the GIL frees them.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

namespace widelane::python {

/// With the GIL. Any thread may drop the result, with or without it.
std::shared_ptr<const void> share_with_any_thread(nanobind::handle object);
/// With the GIL. Python's main thread also runs this soon after an object has been dropped.
void free_dropped_owners() noexcept;
/// For the interpreter's exit, after which it must not be called back.
void stop_freeing_owners();

/// Lets other threads run during a call, and then frees the objects of the transfers that have
/// ended.
struct Unlocked {
  struct FreesOwners {
    ~FreesOwners() { free_dropped_owners(); }
  } last;
  nanobind::gil_scoped_release release;
};

/// Calls `start` without the GIL, and has the transfer that it returns keep `owner`.
template <class Start>
auto start_keeping(nanobind::handle owner, Start start) {
  auto transfer = [&] {
    const Unlocked unlocked;
    return start();
  }();
  if (!owner.is_none()) transfer.keep(share_with_any_thread(owner));
  return transfer;
}

}  // namespace widelane::python
