// Encodes and decodes whole `video` frames, which are always in host memory. Several threads each
// take the next clip and code it in their own session. Both calls first wait for the work on
// `stream`, and return when their own work is done.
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

/// Returns the frame, in memory from one call of allocate(size). See MeasureTiles for `even_step`.
std::span<std::byte> encode_frame(const FrameInfo& info, const Place& tensor,
                                  const std::function<std::byte*(std::size_t)>& allocate,
                                  float even_step = 0);
/// If a clip is damaged, it still restores the others, and then throws.
void decode_frame(const Frame& frame, const Place& tensor);
/// Fills the whole tensor with NaN, or zero if the dtype has none, as decode_frame() does for a
/// damaged clip.
void spoil(const FrameInfo& info, const Place& tensor);

}  // namespace widelane::video
