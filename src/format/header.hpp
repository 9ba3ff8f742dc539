// The first bytes of a frame: what tensor it holds, and how that is coded.
#pragma once

#include <cstddef>
#include <span>

#include "core/portable.hpp"
#include "format/coder.hpp"
#include "widelane/frame.hpp"

namespace widelane {

/// The offset of the format version in a header.
inline constexpr u32 kVersionAt = 4;

struct Header {
  static constexpr u32 kMaxQuads = 6;  // Enough for any shape within kMaxRank and kMaxElements.

  Quad quads[kMaxQuads];
  u32 bytes;
  u64 checksum;  ///< Seeds the checksum of every chunk.
};

/// Returns the codec unchanged, or throws if it cannot code a tensor without a profile and token
/// ids.
Codec for_lone_tensors(Codec codec);
/// Returns the codec as a frame of such a tensor records it, which is called settled: auto becomes
/// lossless, and the channel axis is counted from the front, or is -1 if it is the last. Throws if
/// the codec cannot take the tensor.
Codec settle_codec(Codec codec, DType dtype, const Shape& shape);

/// The chunk coder of such a frame. Version 2 differs from version 1 only in Coder::kFloat8.
Coder coder_of(const FrameInfo& info);

/// The codec in `info` must have been through settle_codec(). The header has the lowest version
/// that has its coder, so that older releases read what they can.
Header write_header(const FrameInfo& info);
/// Throws FormatError unless `bytes` start with a header that write_header() could have written.
FrameInfo read_header(std::span<const std::byte> bytes);

/// The byte that follows a codec's number in frames and packs: its bits, or its QP.
u8 stored_amount(const Codec& codec);
/// Rebuilds a codec from its stored number and that byte, without validating either.
Codec stored_codec(u8 kind, u8 amount);
/// The number that stands for the codec in frames and packs.
u8 stored_number(const Codec& codec);
/// Whether frames and packs also store the codec's error bound, as a double.
bool stores_bound(const Codec& codec);
/// Whether a codec that was read from a pack is one that packs may hold, with valid parameters.
bool is_stored_codec(const Codec& codec);

}  // namespace widelane
