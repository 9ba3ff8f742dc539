// Memory on the host or a GPU, for tests and benchmarks. Every call waits for its copy.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "core/gpu.hpp"

namespace widelane::bench {

class Buffer {
 public:
  Buffer() = default;
  Buffer(Device device, std::size_t size) : device_(device), size_(size) {
    if (device.is_cuda()) {
      memory_ = gpu::allocate(size, device, {}, gpu::Lifetime::kLasting);
      wait();
    } else {
      memory_ =
          std::shared_ptr<std::byte>(new std::byte[size](), std::default_delete<std::byte[]>());
    }
  }
  Buffer(Device device, std::span<const std::byte> bytes) : Buffer(device, bytes.size()) {
    write(bytes);
  }

  /// Host memory that is page-locked, outside the pool.
  static Buffer pinned(std::size_t size) {
    Buffer buffer(Device::cpu(), 0);
    buffer.memory_.reset(static_cast<std::byte*>(gpu::allocate_pinned(size)), gpu::free_pinned);
    if (!buffer.memory_) throw Error("the system refused to pin memory");
    buffer.size_ = size;
    return buffer;
  }

  [[nodiscard]] std::byte* data() const { return memory_.get(); }
  [[nodiscard]] std::span<std::byte> span() const { return {data(), size_}; }
  /// This memory as a tensor of the other's dtype and shape.
  [[nodiscard]] TensorView like(const TensorView& other) const {
    return {data(), other.dtype, other.shape, device_};
  }

  void write(std::span<const std::byte> host) const { copy(data(), host.data(), host.size()); }
  void read(std::span<std::byte> host) const { copy(host.data(), data(), host.size()); }
  [[nodiscard]] std::vector<std::byte> read() const {
    std::vector<std::byte> bytes(size_);
    read(bytes);
    return bytes;
  }

  /// Synchronises the default stream of the buffer's device.
  void wait() const {
    if (!device_.is_cuda()) return;
    const gpu::Scope scope(device_);
    gpu::synchronize(Stream{});
  }

 private:
  void copy(std::byte* to, const std::byte* from, std::size_t size) const {
    const gpu::Scope scope(device_);
    if (device_.is_cuda()) {
      gpu::copy(to, from, size, {});
    } else {
      std::copy_n(from, size, to);
    }
    wait();
  }

  Device device_;
  std::size_t size_ = 0;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace widelane::bench
