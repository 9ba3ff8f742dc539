// Ways to read a tile's rows into vectors. Each gives the 64 columns in the order that is cheapest
// for it, and column() says which: queries are put in that order once, and outputs back.
#pragma once

#include "attention/page.hpp"
#include "attention/vectors.hpp"
#include "codec/fixed/decoder.hpp"

namespace widelane::WL_LEVEL {

inline constexpr u32 kVectors = kTileColumns / kWidth;

struct InOrder {
  WL_INLINE static constexpr u32 column(u32 place) { return place; }
};

template <class Float>
struct RawRow : InOrder {
  const std::byte* row;

  [[nodiscard]] WL_INLINE Floats get(u32 i) const {
    using Bits = typename Float::Bits;
    const std::byte* at = row + i * kWidth * sizeof(Bits);
    if constexpr (sizeof(Bits) == sizeof(float)) return load<Floats>(at);
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xFFFF, load<__m256i>(at));
#elif defined(__F16C__)
    return _mm256_cvtph_ps(load<__m128i>(at));
#else
    return each_lane<Floats>(
        [at](u32 lane) WL_LAMBDA { return Float::widen(load<Bits>(at + lane * sizeof(Bits))); });
#endif
  }
};

template <>
struct RawRow<fixed::BFloat16> {
  const std::byte* row;

  WL_INLINE static constexpr u32 column(u32 place) {
    return place / (2 * kWidth) * 2 * kWidth + place % kWidth * 2 + place / kWidth % 2;
  }

  [[nodiscard]] WL_INLINE Floats get(u32 i) const {
    const auto pairs = load<Words>(row + i / 2 * sizeof(Words));
    return bits_as<Floats>(i % 2 == 0 ? pairs << 16 : pairs & 0xFFFF0000);
  }
};

template <class Float>
struct RawTile {
  using Row = RawRow<Float>;
  static constexpr u32 kRowBytes = kTileColumns * sizeof(typename Float::Bits);

  const std::byte* tile;

  [[nodiscard]] WL_INLINE Row row(u32 number) const {
    Row found{};
    found.row = tile + number * kRowBytes;
    WL_UNROLL
    for (u32 line = 0; line < kRowBytes; line += 64) __builtin_prefetch(found.row + 2048 + line);
    return found;
  }
};

/// The levels of a `fixed` tile times their rows' scales, still rotated.
struct Codes {
  const std::byte* codes;
  const float* scales;
  const float* levels;
  u32 bits;
};

struct AnyCodes : Codes {
  struct Row : InOrder {
    Share<float> values;

    [[nodiscard]] WL_INLINE Floats get(u32 i) const { return load<Floats>(values + i * kWidth); }
  };

  [[nodiscard]] WL_INLINE Row row(u32 number) const {
    Share<u32> found;
    get_codes(codes + number * 8 * bits, bits, found);
    Row row;
    WL_EACH_IN_SHARE (i) row.values[i] = levels[static_cast<int>(found[i])] * scales[number];
    return row;
  }
};

#ifdef __AVX2__
/// All levels fit in a register, so a lookup is one shuffle.
struct FourBitCodes : Codes {
  struct Row {
    Words words;
    Floats table;

    WL_INLINE static constexpr u32 column(u32 place) { return place % 8 * 8 + place / 8; }

    [[nodiscard]] WL_INLINE Floats get(u32 i) const {
      const Words code = words >> each_lane<Words>([i](u32 lane) WL_LAMBDA {
                           return (i * kWidth + lane) / 8 * 4;
                         });
#ifdef __AVX512F__
      return _mm512_maskz_permutexvar_ps(0xFFFF, bits_as<__m512i>(code), table);
#else
      const Floats size = _mm256_permutevar8x32_ps(table, bits_as<__m256i>(code));
      return bits_as<Floats>(bits_as<Words>(size) ^ (code << 28 & fixed::kSignBit));
#endif
    }
  };

  [[nodiscard]] WL_INLINE Row row(u32 number) const {
    __builtin_prefetch(codes + number * 32 + 2048);
    const auto words = load<__m256i>(codes + number * 32);
#ifdef __AVX512F__
    return {bits_as<Words>(_mm512_maskz_broadcast_i64x4(0xFF, words)),
            load<Floats>(levels) * scales[number]};
#else
    return {bits_as<Words>(words), load<Floats>(levels) * scales[number]};
#endif
  }
};
#else
using FourBitCodes = AnyCodes;
#endif

}  // namespace widelane::WL_LEVEL
