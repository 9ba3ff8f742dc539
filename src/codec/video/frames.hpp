// Whole `video` frames, which are always coded from and to host memory. Each thread takes the next
// clip to a session of its own. Both calls start after the work on `stream`, and wait for their
// own.
#pragma once

#include <functional>
#include <span>

#include "widelane/frame.hpp"

namespace widelane::video {

/// A tensor that is dense, with its channel axis last.
struct Place {
  std::byte* data;
  Device device;
  Stream stream;
};

/// Returns the frame, in the memory that it has asked `allocate` for. See MeasureTiles for
/// `even_step`.
std::span<std::byte> encode_frame(const FrameInfo& info, const Place& tensor,
                                  const std::function<std::byte*(std::size_t)>& allocate,
                                  float even_step = 0);
/// Restores every clip that it can before it throws.
void decode_frame(const Frame& frame, const Place& tensor);
/// Fills it as decode_frame() does the clips that fail.
void spoil(const FrameInfo& info, const Place& tensor);

}  // namespace widelane::video
