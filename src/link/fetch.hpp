// Host frames that are decoded again and again, in the background and in the caller's memory.
#pragma once

#include <vector>

#include "widelane/batch.hpp"
#include "widelane/frame.hpp"

namespace widelane {

/// Nothing here allocates or waits on a GPU, so it must outlast the work that it queues.
class Fetch {
 public:
  /// They share a codec that runs in a graph. One that is given twice crosses the link once.
  explicit Fetch(std::vector<Frame> frames);

  /// Their tensors, one after the other.
  [[nodiscard]] std::size_t tensor_bytes() const { return tensor_bytes_; }
  [[nodiscard]] std::size_t staging_bytes() const { return staging_bytes_; }

  /// Copies the frames to a GPU.
  void stage(std::byte* staging, Device device, Stream stream) const;
  /// From there, or on the CPU from where they are. A failure sets `status`, as in decode_into().
  void decode(std::byte* staging, std::byte* tensors, Status* status, Device device,
              Stream stream) const;

 private:
  struct Member {
    Frame frame;
    std::size_t staged_at;
    bool is_repeat;
  };

  std::vector<Member> members_;
  std::size_t tensor_bytes_ = 0;
  std::size_t staging_bytes_ = 0;
};

}  // namespace widelane
