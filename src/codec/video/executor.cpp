#include "codec/video/executor.hpp"

#include <algorithm>
#include <map>
#include <mutex>

#include "core/gpu.hpp"

namespace widelane::video {
namespace {

// Never destroyed: CUDA may be gone before static objects are.
struct IdleStreams {
  std::mutex mutex;
  std::map<int, std::vector<Stream>> by_device;

  static IdleStreams& get() {
    static IdleStreams& streams = *new IdleStreams;
    return streams;
  }
};

// The work is passed by value, so that the compiler knows that its byte stores cannot change it.
template <class Work>
void run_here(const Work work, u32 count) {
  for (u32 i = 0; i < count; ++i) work(i);
}

void run_here(const MeasureTiles work, u32 count) {
  TileSmem workspace{};
  for (u32 tile = 0; tile < count; ++tile) {
    work(tile, workspace, [](u32 steps, auto step) { run_here(step, steps); });
  }
}

}  // namespace

Executor::Executor(Device device) : device_(device) {
  if (!device.is_cuda()) return;
  const std::lock_guard lock(IdleStreams::get().mutex);
  auto& idle = IdleStreams::get().by_device[device.index];
  if (idle.empty()) idle.push_back(gpu::create_stream());
  stream_ = idle.back();
  idle.pop_back();
}

Executor::~Executor() {
  if (!device_.is_cuda()) return;
  gpu::drain(device_, stream_);
  const std::lock_guard lock(IdleStreams::get().mutex);
  IdleStreams::get().by_device[device_.index].push_back(stream_);
}

Scratch Executor::allocate(u64 bytes) const {
  if (device_.is_cuda()) return gpu::allocate(bytes, device_, stream_);
  return {new std::byte[bytes], std::default_delete<std::byte[]>()};
}

Scratch Executor::upload(std::span<const std::byte> host) const {
  if (!device_.is_cuda()) return {Scratch(), const_cast<std::byte*>(host.data())};
  Scratch shared = allocate(host.size());
  copy(shared.get(), host.data(), host.size());
  return shared;
}

void Executor::clear(std::byte* to, u64 bytes) const {
  if (device_.is_cuda()) return gpu::clear(to, bytes, stream_);
  std::fill_n(to, bytes, std::byte{});
}

void Executor::copy(void* to, const void* from, u64 bytes) const {
  if (device_.is_cuda()) return gpu::copy(to, from, bytes, stream_);
  if (bytes > 0) std::memcpy(to, from, bytes);
}

void Executor::run(const Step& step, u32 count) const {
  if (count == 0) return;
  if (device_.is_cuda()) return queue_step(step, count, stream_);
  std::visit([count](const auto& work) { run_here(work, count); }, step);
}

void Executor::wait() const {
  if (device_.is_cuda()) gpu::synchronize(stream_);
}

}  // namespace widelane::video
