// Encodes one clip of a tensor as a chunk, and decodes it.
#pragma once

#include "codec/video/hevc.hpp"

namespace widelane::video {

struct ClipOptions {
  int qp = 0;
  /// See MeasureTiles.
  float even_step = 0;
};

/// `tensor` must be on the session's device. Encoding and decoding both return only when the
/// session's executor is idle.
Bytes encode_clip(const Clip& clip, Numbers tensor, const ClipOptions& options, Encoder& encoder,
                  int threads);
/// The chunk must have passed its checksum and check_clip(). Throws FormatError for a bad HEVC
/// stream.
void decode_clip(const Clip& clip, std::span<const std::byte> chunk, Numbers tensor,
                 Decoder& decoder);

/// Throws FormatError if any part of the chunk other than its HEVC stream breaks the format's
/// rules.
void check_clip(const Clip& clip, std::span<const std::byte> chunk, u32 number_bytes);

}  // namespace widelane::video
