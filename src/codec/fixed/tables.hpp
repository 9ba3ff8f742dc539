// The encoding and decoding tables of `fixed`, built from its Lloyd-Max levels.
#pragma once

#include <bit>

#include "codec/fixed/levels.hpp"

namespace widelane::fixed {

inline constexpr u32 kLevelUnit = 4096;

/// The encoder's table has this many entries for each standard deviation, up to 4.5 of them.
WL_INLINE constexpr u32 resolution(u32 bits) { return lesser(4U << bits, 512U); }
WL_INLINE constexpr u32 nearest_size(u32 bits) { return resolution(bits) * 9 / 2; }
WL_INLINE constexpr u32 nearest_start(u32 bits) { return ((4U << bits) - 16) * 9 / 2; }

/// The decoder's table has each code's level. A second half is for rows that flag NaNs, where the
/// code's lowest bit is the flag, and two codes share their mean level.
WL_INLINE constexpr u32 levels_size(u32 bits) { return 2U << bits; }
WL_INLINE constexpr u32 levels_start(u32 bits) { return levels_size(bits) - 8; }

struct alignas(16) Tables {
  /// The nearest positive level as a float, with its code in the low byte of the mantissa.
  u32 nearest[nearest_start(8) + nearest_size(8)];
  float levels[levels_start(8) + levels_size(8)];
};

constexpr Tables make_tables() {
  Tables tables{};
  for (u32 bits = 2; bits <= 8; ++bits) {
    const u32 half = 1U << (bits - 1);
    const u16* level = kLevels + half - 2;
    for (u32 i = 0, code = 0; i < nearest_size(bits); ++i) {
      while (code + 1 < half &&
             2 * i * kLevelUnit > (level[code] + level[code + 1]) * resolution(bits)) {
        ++code;
      }
      tables.nearest[nearest_start(bits) + i] =
          std::bit_cast<u32>(static_cast<float>(level[code])) | code;
    }
    float* levels = tables.levels + levels_start(bits);
    for (u32 code = 0; code < half; ++code) {
      const u32 middle = (level[code & ~1U] + level[code | 1U]) / 2;
      levels[code] = level[code];
      levels[code + half] = -levels[code];
      levels[code + 2 * half] = static_cast<float>(middle);
      levels[code + 3 * half] = -static_cast<float>(middle);
    }
  }
  return tables;
}

#ifndef __CUDACC__
inline constexpr Tables kTables = make_tables();
#endif

}  // namespace widelane::fixed
