#include "owners.hpp"

#include <pthread.h>

#include <mutex>
#include <vector>

namespace widelane::python {
namespace {

struct Dropped {
  static Dropped& get() {
    static Dropped* const kDropped = [] {
      const auto unlock = [] { get().mutex.unlock(); };
      pthread_atfork([] { get().mutex.lock(); }, unlock, unlock);
      return new Dropped;
    }();
    return *kDropped;
  }

  std::mutex mutex;
  std::vector<PyObject*> objects;
  bool is_call_pending = false, is_exiting = false;
};

int run_pending_call(void* /*unused*/) {
  {
    const std::lock_guard lock(Dropped::get().mutex);
    Dropped::get().is_call_pending = false;
  }
  free_dropped_owners();
  return 0;
}

}  // namespace

std::shared_ptr<const void> share_with_any_thread(nanobind::handle object) {
  Dropped& dropped = Dropped::get();
  return {object.inc_ref().ptr(), [&dropped](PyObject* last) {
            const std::lock_guard lock(dropped.mutex);
            dropped.objects.push_back(last);
            if (!dropped.is_call_pending && !dropped.is_exiting)
              dropped.is_call_pending = Py_AddPendingCall(run_pending_call, nullptr) == 0;
          }};
}

void free_dropped_owners() noexcept {
  std::vector<PyObject*> objects;
  {
    const std::lock_guard lock(Dropped::get().mutex);
    objects.swap(Dropped::get().objects);
  }
  for (PyObject* object : objects) Py_DECREF(object);
}

void stop_freeing_owners() {
  const std::lock_guard lock(Dropped::get().mutex);
  Dropped::get().is_exiting = true;
}

}  // namespace widelane::python
