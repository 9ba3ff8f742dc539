// Readers that load a tile's rows into CPU vectors. Each returns the 64 columns in the order that
// is cheapest for it, which column() describes. The queries are permuted to that order once, and
// the outputs are permuted back.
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

/// Reads the levels of a `fixed` tile times their rows' scales, without undoing the rotation.
struct Codes {
  const std::byte* codes;
  /// The chunk that is read after this one.
  const std::byte* next;
  const float* scales;
  const float* levels;
  u32 bits;

  WL_INLINE void fetch_beyond(const std::byte* row, u32 number) const {
    __builtin_prefetch(row + 2048);
    __builtin_prefetch(next + 8 * number, 0, 2);
  }
};

#ifdef __AVX2__
/// Reads codes of any bit width that has at most kLevels positive levels.
template <u32 kLevels>
struct AnyCodes : Codes {
  /// A vector's codes are loaded as the 16 bytes that end with them. A row is never at the start of
  /// a chunk, so the load stays inside it.
  struct Row : InOrder {
    const AnyCodes& tile;
    const std::byte* start;
    float scale;

    [[nodiscard]] WL_INLINE Floats get(u32 i) const {
      const std::byte* end = start + (i + 1) * (kWidth / 8) * tile.bits;
#ifdef __AVX512F__
      const auto bytes = _mm512_maskz_broadcast_i32x4(0xFFFF, load<__m128i>(end - 16));
      const auto pairs = bits_as<Words>(_mm512_shuffle_epi8(bytes, bits_as<__m512i>(tile.picks)));
#else
      const auto bytes = _mm256_broadcastsi128_si256(load<__m128i>(end - 16));
      const auto pairs = bits_as<Words>(_mm256_shuffle_epi8(bytes, bits_as<__m256i>(tile.picks)));
#endif
      return look_up(pairs >> tile.shifts & ((1U << tile.bits) - 1)) * scale;
    }

    [[nodiscard]] WL_INLINE Floats look_up(Words code) const {
#ifdef __AVX512F__
      const auto among = [&](u32 first) WL_LAMBDA -> Floats {
        return _mm512_permutex2var_ps(load<Floats>(tile.levels + first), bits_as<__m512i>(code),
                                      load<Floats>(tile.levels + first + 16));
      };
      Floats level = among(0);
      if constexpr (kLevels > 32) {
        const auto is_upper = (code & 32) != 0;
        level =
            (code & 64) != 0 ? (is_upper ? among(96) : among(64)) : (is_upper ? among(32) : level);
      }
      // The table also has the negative levels, after the positive ones, so the sign is set from
      // the code.
      return bits_as<Floats>((bits_as<Words>(level) & ~fixed::kSignBit) |
                             (code << (32 - tile.bits) & fixed::kSignBit));
#else
      return _mm256_i32gather_ps(tile.levels, bits_as<__m256i>(code), sizeof(float));
#endif
    }
  };

  /// For each lane: the two bytes that hold its code, and where it starts in them.
  Words picks = each_lane<Words>([this](u32 lane) WL_LAMBDA {
    return (16 - kWidth / 8 * bits + lane * bits / 8) * 0x101 + 0x100;
  });
  Words shifts = each_lane<Words>([this](u32 lane) WL_LAMBDA { return lane * bits % 8; });

  [[nodiscard]] WL_INLINE Row row(u32 number) const {
    fetch_beyond(codes + number * 8 * bits, number);
    return {{}, *this, codes + number * 8 * bits, scales[number]};
  }
};

/// With four bits all levels fit in one register, so a look-up is a single shuffle.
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
    fetch_beyond(codes + number * 32, number);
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
template <u32>
struct AnyCodes : Codes {
  struct Row : InOrder {
    Fragment<float> values;

    [[nodiscard]] WL_INLINE Floats get(u32 i) const { return load<Floats>(values + i * kWidth); }
  };

  [[nodiscard]] WL_INLINE Row row(u32 number) const {
    Fragment<u32> found;
    get_codes(codes + number * 8 * bits, bits, found);
    Row row;
    WL_EACH_IN_FRAGMENT (i) row.values[i] = levels[static_cast<int>(found[i])] * scales[number];
    return row;
  }
};

using FourBitCodes = AnyCodes<8>;
#endif

}  // namespace widelane::WL_LEVEL
