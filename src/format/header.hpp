// The first bytes of a frame: what tensor it holds, and how that is coded.
#pragma once

#include <cstddef>
#include <span>

#include "core/portable.hpp"
#include "widelane/frame.hpp"

namespace widelane {

inline constexpr u8 kFormatVersion = 1;

struct Header {
  static constexpr u32 kMaxQuads = 6;  // Enough for any shape within kMaxRank and kMaxElements.

  Quad quads[kMaxQuads];
  u32 bytes;
  u64 checksum;  ///< Seeds the checksum of every chunk.
};

/// Returns the codec, unless it needs context.
Codec for_lone_tensors(Codec codec);
/// The codec as a frame of such a tensor records it: not auto, and with the channel axis counted
/// from the front unless it is the last. Refuses a codec that cannot take the tensor.
Codec settle_codec(Codec codec, DType dtype, const Shape& shape);

/// Whether the frame is cut into panels, for prediction.
bool is_in_panels(const FrameInfo& info);

/// `info` holds a settled codec.
Header write_header(const FrameInfo& info);
/// Throws FormatError unless `bytes` start with a header that write_header() could have written.
FrameInfo read_header(std::span<const std::byte> bytes);

/// The byte that follows a codec's number in frames and packs: its bits, or its QP.
u8 stored_amount(const Codec& codec);
/// From those two bytes, unchecked.
Codec stored_codec(u8 kind, u8 amount);
/// The number that stands for the codec in frames and packs.
u8 stored_number(const Codec& codec);
/// Whether frames and packs also store the codec's error bound, as a double.
bool stores_bound(const Codec& codec);
/// Whether a codec that was read from a pack is one that packs may hold, with valid parameters.
bool is_stored_codec(const Codec& codec);

}  // namespace widelane
