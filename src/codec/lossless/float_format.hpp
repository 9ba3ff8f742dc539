// How the lossless float coder splits a number, and the layout of its chunks.
//
// A float's top 16 bits are its head, which is entropy coded. The rest is its tail, which is stored
// raw in pieces of 16 bits. A tile's rows are cut into parts. In each part, each of the 32 lanes
// has its own bitstream, so that all of them can be coded in parallel. A chunk is:
//
//   | FloatHead | 64 shapes | the bitstreams | zeros | each bitstream's length |
//
// A shape is the model of one column: see float_model.hpp.
#pragma once

#include "core/dtype.hpp"
#include "format/tiling.hpp"

namespace widelane::lossless {

template <Number kNumber>
struct FloatFormat {
  static constexpr bool kDouble = kNumber == Number::kFloat64;
  static constexpr bool kPaired = kNumber == Number::kFloat16 || kNumber == Number::kBFloat16;
  static constexpr u32 kBytes = kDouble ? 8 : kPaired ? 2 : 4;
  static constexpr u32 kPieces = kBytes / 2 - 1;
  static constexpr u32 kTailBits = 16 * kPieces;
  /// A cell is the range of floats with one sign and within half an octave. This many low bits of
  /// the head give the position within the cell.
  static constexpr u32 kFineBits = kDouble ? 3 : kNumber == Number::kFloat16 ? 9 : 6;
  static constexpr u32 kMostDropped = kFineBits + kTailBits;
  static constexpr u32 kPartRows = 128 / kBytes;
};

inline constexpr u32 kMostParts = kMostFloatTileBytes / (128 * kTileColumns);
/// A bitstream is never longer than its numbers would be uncoded.
inline constexpr u32 kMostBitstreamBits = 2048;
/// An encoder stores a bitstream raw if it ever gets this much longer than the numbers read so far.
inline constexpr u32 kSlackBits = 64;
/// How far past the end of the chunk a damaged bitstream can make a decoder read.
inline constexpr u32 kOverrunBytes = 432;
/// The length of the longest prefix code, and the bits that a decoder reads ahead with each symbol
/// so that it already has the next code.
inline constexpr u32 kCodeBits = 7;
inline constexpr u32 kAheadBits = 8;
/// Masks the bit count in a table entry. In a decoding table the count includes kAheadBits.
inline constexpr u32 kCountMask = 31;
/// In a sparse tile, a mark is a bitmap of the zeros that a lane has in this many rows.
inline constexpr u32 kMarkedRows = 4;
inline constexpr u32 kShapesAt = 8;
inline constexpr u32 kBitstreamsAt = kShapesAt + 2 * kTileColumns;

/// The value to which a symbol's bits are added to give the head, in the top half of a word.
template <u32 kShift, class Word>
WL_INLINE Word head_base(const Word& entry, const Word& window) {
  return (entry & ~kCountMask) * (0x10000U >> kShift) + window;
}

enum class FloatMode : u8 { kConstant, kDense, kSparse };

struct alignas(8) FloatHead {
  FloatMode mode;
  u8 dropped;    ///< The number of low bits that are zero in the whole tile, and not stored.
  u8 zero_bits;  ///< 1 if a zero that a mark flags is followed by its sign bit, and otherwise 0.
  u8 width;      ///< Each bitstream's length is stored in this many bits, minus `least`.
  u32 least;

  [[nodiscard]] WL_INLINE u32 lengths_bytes(u32 parts) const { return 4 * parts * width; }
  [[nodiscard]] WL_INLINE u32 chunk_bytes(u32 parts, u32 bitstream_bits) const {
    return pad16(kBitstreamsAt + ceil_div(bitstream_bits, 8U) + lengths_bytes(parts));
  }
  /// Whether the bitstreams' lengths can be read from a chunk of `length` bytes.
  [[nodiscard]] WL_INLINE bool fits(u32 parts, u32 length) const {
    return width <= 12 && least <= kMostBitstreamBits && chunk_bytes(parts, 0) <= length;
  }
  WL_INLINE void span_lengths(u32 shortest, u32 longest) {
    least = shortest;
    const u32 range = longest - shortest;
    width = range == 0 ? 0 : (bits_as<u32>(static_cast<float>(range)) >> 23) - 126;
  }
};

/// The warps in a block whose tiles take at most `chunk_bytes`: one for each part, but at least
/// four, which fetch a small tile faster than fewer would.
inline u32 warps_for(u32 chunk_bytes) {
  return greater(ceil_div(chunk_bytes, kMostFloatTileBytes / kMostParts), 4U);
}

/// Calls `use` with `number`, which must be a float type, as its template argument.
template <class Use>
auto with_float(Number number, Use use) {
  if (number == Number::kBFloat16) return use.template operator()<Number::kBFloat16>();
  if (number == Number::kFloat16) return use.template operator()<Number::kFloat16>();
  if (number == Number::kFloat32) return use.template operator()<Number::kFloat32>();
  return use.template operator()<Number::kFloat64>();
}

}  // namespace widelane::lossless
