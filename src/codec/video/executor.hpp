// An executor runs one thread's work on pictures, either directly on the CPU or on its own stream
// of a GPU.
#pragma once

#include <memory>
#include <span>

#include "codec/video/steps.hpp"

namespace widelane::video {

using Bytes = std::vector<std::byte>;
using Scratch = std::shared_ptr<std::byte>;

/// The executor's device must be current for every call.
class Executor {
 public:
  explicit Executor(Device device);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  /// Waits for the queued work.
  ~Executor();

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] Stream stream() const { return stream_; }

  /// Allocates memory on the device. It must be released before the executor is destroyed.
  [[nodiscard]] Scratch allocate(u64 bytes) const;
  /// Makes host bytes readable on the device, by copying them if it is a GPU. They must stay valid
  /// until the next wait().
  [[nodiscard]] Scratch upload(std::span<const std::byte> host) const;

  // These run in the order of the calls. On a GPU they are only queued.
  void clear(std::byte* to, u64 bytes) const;
  void copy(void* to, const void* from, u64 bytes) const;
  void run(const Step& step, u32 count) const;

  void wait() const;

 private:
  Device device_;
  std::shared_ptr<const Stream> borrowed_;
  Stream stream_;
};

}  // namespace widelane::video
