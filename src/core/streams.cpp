#include "core/streams.hpp"

namespace widelane {

std::shared_ptr<const Stream> borrow_stream(Device device) {
  if (!device.is_cuda()) return std::make_shared<const Stream>();
  static auto& pool = *new DevicePool<Stream>;
  return pool.borrow(device, [] { return gpu::create_stream(); });
}

DeviceStream utility_stream(Device device) {
  static std::mutex mutex;
  static auto& streams = *new std::map<int, std::shared_ptr<const Stream>>;
  const std::lock_guard lock(mutex);
  auto& stream = streams[device.index];
  if (!stream) stream = borrow_stream(device);
  return {device, *stream};
}

void synchronize(const DeviceStream& stream) {
  if (!stream.device.is_cuda()) return;
  const gpu::Scope scope(stream.device);
  gpu::synchronize(stream.stream);
}

// A stream that waits for an event keeps the recording that it was given, so the event can be lent
// again as soon as the host has no more questions for it.
StreamEvent::StreamEvent(const DeviceStream& stream, bool is_timed) : stream_(stream) {
  static auto& timed = *new DevicePool<Recording>;
  static auto& untimed = *new DevicePool<Recording>;
  const gpu::Scope scope(stream.device);
  event_ = (is_timed ? timed : untimed).borrow(stream.device, [=] {
    return gpu::create_event(is_timed);
  });
  event_->is_known_to_have_passed = false;
  gpu::record(event_->event, stream.stream);
}

void StreamEvent::precede(const DeviceStream& later) const {
  if (!event_ || event_->is_known_to_have_passed || later == stream_) return;
  const gpu::Scope scope(later.device);
  gpu::wait(later.stream, event_->event);
}

bool StreamEvent::has_passed() const {
  if (!event_ || event_->is_known_to_have_passed) return true;
  const gpu::Scope scope(stream_.device);
  if (!gpu::has_passed(event_->event)) return false;
  return event_->is_known_to_have_passed = true;
}

void StreamEvent::synchronize() const {
  if (!event_ || event_->is_known_to_have_passed) return;
  const gpu::Scope scope(stream_.device);
  gpu::synchronize(event_->event);
  event_->is_known_to_have_passed = true;
}

double StreamEvent::seconds_since(const StreamEvent& earlier) const {
  const gpu::Scope scope(stream_.device);
  return gpu::seconds_between(earlier.event_->event, event_->event);
}

}  // namespace widelane
