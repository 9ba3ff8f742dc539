#include "codec/video/executor.hpp"

#include <algorithm>

#include "core/gpu.hpp"

#include "core/streams.hpp"

namespace widelane::video {
namespace {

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

Executor::Executor(Device device)
    : device_(device), borrowed_(borrow_stream(device)), stream_(*borrowed_) {}

Executor::~Executor() {
  if (device_.is_cuda()) gpu::drain(device_, stream_);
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
