// One clip between a tensor and its chunk.
#pragma once

#include "codec/video/hevc.hpp"

namespace widelane::video {

struct ClipOptions {
  int qp = 0;
  /// See MeasureTiles.
  float even_step = 0;
};

/// `tensor` is on the session's device. Both return when its desk is idle.
Bytes encode_clip(const Clip& clip, Numbers tensor, const ClipOptions& options, Encoder& encoder,
                  int threads);
/// The chunk has passed its checksum, and check_clip(). Throws FormatError for a bad stream.
void decode_clip(const Clip& clip, std::span<const std::byte> chunk, Numbers tensor,
                 Decoder& decoder);

/// Throws FormatError if anything but its stream breaks the format's rules.
void check_clip(const Clip& clip, std::span<const std::byte> chunk, u32 number_bytes);

}  // namespace widelane::video
