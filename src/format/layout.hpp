// Everything that follows from a frame's codec, dtype and shape: its header, how the tensor is cut
// into chunks, and how large those can be.
#pragma once

#include "core/dtype.hpp"
#include "format/coder.hpp"
#include "format/header.hpp"
#include "format/panels.hpp"
#include "format/tiling.hpp"
#include "widelane/frame.hpp"

namespace widelane {

inline constexpr u32 kRawChunkBytes = 16 << 10;
/// The largest compression ratio that a valid frame can have. It bounds what a forged header can
/// make a reader allocate.
inline constexpr u64 kMostExpansion = 8192;

/// The chunks in a raw frame. An empty tensor has one.
inline u64 raw_chunks(u64 tensor_bytes) {
  return greater<u64>(ceil_div<u64>(tensor_bytes, kRawChunkBytes), 1);
}

struct alignas(16) IndexEntry {
  u64 end;  ///< The offset at which the chunk ends and the next starts.
  u64 checksum;
};

/// A layout is plain data, so that it can be a kernel argument.
struct Layout {
  Header header;
  Tiling tiling;      ///< Not set for raw or video, or if `in_panels`.
  Paneling paneling;  ///< Set only if `in_panels`, as are `bound` and `encoding`.
  double bound;
  u64 tensor_bytes;
  u64 nan;
  u32 chunks;
  /// The largest size of a chunk. For raw and fixed it is also the stride between chunks.
  u32 chunk_bytes;
  u32 number_bytes;
  u32 bits;
  Number number;
  Codec::Kind kind;
  Coder coder;
  Encoding encoding;
  bool in_panels;  ///< Whether `coder` is the one that predicts panels.

  /// The codec in `info` must have been through settle_codec().
  static Layout of(const FrameInfo& info);

  // CoderTraits says what these three mean.
  [[nodiscard]] WL_INLINE bool knows_size() const { return traits_of(coder).knows_size; }
  [[nodiscard]] bool has_block_per_chunk() const { return traits_of(coder).has_block_per_chunk; }
  [[nodiscard]] bool has_windows() const { return traits_of(coder).has_windows; }

  /// Whether the chunks, laid end to end, are the tensor's bytes.
  [[nodiscard]] WL_INLINE bool is_verbatim() const { return coder == Coder::kRaw; }
  /// Whether the codec restores every bit whatever its parameter: raw and lossless.
  [[nodiscard]] bool is_exact() const;
  /// For a layout with windows: the offset in the tensor's bytes at which a chunk starts, or
  /// `tensor_bytes` if `chunk` is `chunks`.
  [[nodiscard]] u64 chunk_start(u32 chunk) const;
  /// The number of chunks whose tiles lie side by side in the tensor, so that a window must take
  /// all of them or none. It is 1 for raw, and for a layout without windows.
  [[nodiscard]] u32 chunks_per_band() const;
  /// The most tensor bytes that chunks_per_band() chunks cover. It is never 0.
  [[nodiscard]] u64 band_bytes() const;
  /// Whether the tensor is cut into panels of one-byte integers with two or more axes. Such tensors
  /// have an encoding kernel of their own.
  [[nodiscard]] bool is_picture() const {
    return in_panels && number_bytes == 1 && !encoding.is_float() && !paneling.is_series;
  }
  [[nodiscard]] WL_INLINE u64 index_bytes() const { return u64{chunks} * sizeof(IndexEntry); }
  /// The offset in the frame at which the index ends and the first chunk starts.
  [[nodiscard]] WL_INLINE u64 index_end() const { return header.bytes + index_bytes(); }
  /// The most bytes that `count` chunks from `first` on can take. It is exact if knows_size().
  [[nodiscard]] WL_INLINE u64 max_bytes(u32 first, u32 count) const {
    const u64 spaced = u64{count} * chunk_bytes;
    switch (coder) {
      case Coder::kRaw:
        return lesser(spaced, tensor_bytes - u64{first} * chunk_bytes);
      case Coder::kFixed:
      case Coder::kClips:
        return spaced;
      case Coder::kFloats:
      case Coder::kFloat8:
      case Coder::kPlanes:
      case Coder::kPanels:  // A tile that does not shrink is stored, padded to 16 bytes.
        return lesser(spaced, tensor_bytes + u64{count} * sizeof(Quad));
    }
    __builtin_unreachable();
  }
  [[nodiscard]] u64 max_frame_bytes() const { return index_end() + max_bytes(0, chunks); }

  // These two read a frame in host memory. chunk_in() trusts the index, so check that first.
  [[nodiscard]] IndexEntry entry_in(const std::byte* frame, u32 chunk) const {
    return load<IndexEntry>(frame + header.bytes + u64{chunk} * sizeof(IndexEntry));
  }
  [[nodiscard]] std::span<const std::byte> chunk_in(const std::byte* frame, u32 chunk) const {
    return {frame + (chunk == 0 ? index_end() : entry_in(frame, chunk - 1).end),
            frame + entry_in(frame, chunk).end};
  }
};

/// Validates the shape, and passes the codec through settle_codec().
FrameInfo frame_info(const Codec& codec, DType dtype, const Shape& shape);

}  // namespace widelane
