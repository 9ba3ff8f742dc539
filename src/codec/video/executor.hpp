// Where one thread works on pictures: the CPU, or a stream of its own on a GPU.
#pragma once

#include <memory>
#include <span>

#include "codec/video/steps.hpp"

namespace widelane::video {

using Bytes = std::vector<std::byte>;
using Scratch = std::shared_ptr<std::byte>;

/// Its device is current for every call.
class Executor {
 public:
  explicit Executor(Device device);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  /// Waits for its work.
  ~Executor();

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] Stream stream() const { return stream_; }

  /// It must be given up before the desk is.
  [[nodiscard]] Scratch allocate(u64 bytes) const;
  /// Host bytes as the device can read them. They must last until the next wait().
  [[nodiscard]] Scratch upload(std::span<const std::byte> host) const;

  // In order, and on a GPU only queued.
  void clear(std::byte* to, u64 bytes) const;
  void copy(void* to, const void* from, u64 bytes) const;
  void run(const Step& step, u32 count) const;

  void wait() const;

 private:
  Device device_;
  Stream stream_;
};

}  // namespace widelane::video
