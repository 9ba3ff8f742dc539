// CUDA streams and events, which are made once and then borrowed.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "core/gpu.hpp"

namespace widelane {

/// Lends objects that are costly to make and belong to one GPU. A pool is never destroyed, since
/// CUDA may shut down before static objects do.
template <class Object>
class DevicePool {
 public:
  /// The object returns to the pool when the result is dropped. `make` runs with the device
  /// current.
  template <class Make>
  std::shared_ptr<Object> borrow(Device device, Make make) {
    Object* object = nullptr;
    {
      const std::lock_guard lock(mutex_);
      if (auto& idle = idle_[device.index]; !idle.empty()) {
        object = idle.back();
        idle.pop_back();
      }
    }
    if (object == nullptr) {
      const gpu::Scope scope(device);
      object = new Object(make());
    }
    return {object, [this, device](Object* used) {
              const std::lock_guard lock(mutex_);
              idle_[device.index].push_back(used);
            }};
  }

 private:
  std::mutex mutex_;
  std::map<int, std::vector<Object*>> idle_;
};

/// A stream with its device. The handle alone is ambiguous, as each device has a default stream.
struct DeviceStream {
  Device device;
  Stream stream;

  bool operator==(const DeviceStream& other) const {
    return device == other.device && stream.handle == other.stream.handle;
  }
};

/// A stream of high priority for one user at a time. For the host, it is the default stream.
std::shared_ptr<const Stream> borrow_stream(Device device);
/// A stream that lasts as long as the process and never waits for a caller's work. It is for
/// freeing memory, and for copies that are waited for at once.
DeviceStream utility_stream(Device device);
void synchronize(const DeviceStream& stream);

/// An event that has been recorded on a stream. A default one has passed.
class StreamEvent {
 public:
  StreamEvent() = default;
  explicit StreamEvent(const DeviceStream& stream, bool is_timed = false);

  explicit operator bool() const { return event_ != nullptr; }
  /// Has what is queued on `later` from now on wait for this event.
  void precede(const DeviceStream& later) const;
  [[nodiscard]] bool has_passed() const;
  void synchronize() const;
  /// Both events are timed, have passed, and are on one device.
  [[nodiscard]] double seconds_since(const StreamEvent& earlier) const;

 private:
  struct Recording {
    explicit Recording(gpu::Event made) : event(made) {}

    gpu::Event event;
    /// Asking CUDA again would take microseconds.
    std::atomic<bool> is_known_to_have_passed = false;
  };

  DeviceStream stream_;
  std::shared_ptr<Recording> event_;
};

/// Has what is queued on `later` from now on wait for what is now queued on `earlier`.
inline void follow(const DeviceStream& later, const DeviceStream& earlier) {
  if (later != earlier) StreamEvent(earlier).precede(later);
}

}  // namespace widelane
