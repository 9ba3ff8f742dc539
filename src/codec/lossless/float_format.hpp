// A float as the coder splits it, and the chunk that holds a tile of them.
//
// The top 16 bits are the head, and the rest the tail, in pieces of 16. A tile's rows are cut into
// parts, and in each part every lane has a string of bits to itself, so that all of them can be
// coded at once:
//
//   | FloatHead | 64 shapes | the strings | zeros | each string's length |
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
  /// The head's bits within a cell, which is a sign and half an octave.
  static constexpr u32 kFineBits = kDouble ? 3 : kNumber == Number::kFloat16 ? 9 : 6;
  static constexpr u32 kMostDropped = kFineBits + kTailBits;
  static constexpr u32 kPartRows = 128 / kBytes;
};

inline constexpr u32 kMostParts = kMostFloatTileBytes / (128 * kTileColumns);
/// No string is longer than its numbers.
inline constexpr u32 kMostBitstreamBits = 2048;
/// An encoder gives up on a string that gets this far ahead of its numbers' own bits.
inline constexpr u32 kSlackBits = 64;
/// What a damaged string may have a decoder read past the chunk.
inline constexpr u32 kOverrunBytes = 432;
/// The longest code, and what a decoder takes past a symbol so as to have the next code with it.
inline constexpr u32 kCodeBits = 7;
inline constexpr u32 kAheadBits = 8;
/// A table's entry has the number of bits here. A decoder's counts kAheadBits more.
inline constexpr u32 kCountMask = 31;
/// In a sparse tile, one mark tells the zeros of this many rows.
inline constexpr u32 kMarkedRows = 4;
inline constexpr u32 kShapesAt = 8;
inline constexpr u32 kBitstreamsAt = kShapesAt + 2 * kTileColumns;

/// What the bits from a string are added to, for a head in the top half of a word.
template <u32 kShift, class Word>
WL_INLINE Word head_base(const Word& entry, const Word& window) {
  return (entry & ~kCountMask) * (0x10000U >> kShift) + window;
}

enum class FloatMode : u8 { kConstant, kDense, kSparse };

struct alignas(8) FloatHead {
  FloatMode mode;
  u8 dropped;    ///< Low bits that are zero throughout the tile.
  u8 zero_bits;  ///< 1 if a marked zero has its sign with it.
  u8 width;      ///< The bits of a length, which counts from `least`.
  u32 least;

  [[nodiscard]] WL_INLINE u32 lengths_bytes(u32 parts) const { return 4 * parts * width; }
  [[nodiscard]] WL_INLINE u32 chunk_bytes(u32 parts, u32 bitstream_bits) const {
    return pad16(kBitstreamsAt + ceil_div(bitstream_bits, 8U) + lengths_bytes(parts));
  }
  WL_INLINE void span_lengths(u32 shortest, u32 longest) {
    least = shortest;
    const u32 range = longest - shortest;
    width = range == 0 ? 0 : (bits_as<u32>(static_cast<float>(range)) >> 23) - 126;
  }
};

/// The warps of a block whose tiles take at most `chunk_bytes`. Four fetch a small one sooner.
inline u32 warps_for(u32 chunk_bytes) {
  return greater(ceil_div(chunk_bytes, kMostFloatTileBytes / kMostParts), 4U);
}

/// Calls `use` with the number of a float dtype as a template argument.
template <class Use>
auto with_float(Number number, Use use) {
  if (number == Number::kBFloat16) return use.template operator()<Number::kBFloat16>();
  if (number == Number::kFloat16) return use.template operator()<Number::kFloat16>();
  if (number == Number::kFloat32) return use.template operator()<Number::kFloat32>();
  return use.template operator()<Number::kFloat64>();
}

}  // namespace widelane::lossless
