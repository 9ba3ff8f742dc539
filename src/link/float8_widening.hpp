// Converts between float8 and bfloat16, so that `fixed` can code a float8 cache. Widening is exact.
#pragma once

#include "core/portable.hpp"

namespace widelane {

/// Either e4m3fn, with 3 fraction bits, or e5m2, with 2.
struct Float8 {
  u32 fraction_bits;

  /// Infinity becomes NaN, as it would in `fixed`.
  [[nodiscard]] WL_INLINE u16 widen(u8 code) const {
    const u32 sign = (code & 0x80U) << 8, size = code & 0x7FU;
    if (size > largest()) return 0x7FC0;
    if (size >> fraction_bits != 0) return sign | ((size << dropped_bits()) + exponent_offset());
    const float subnormal = bits_as<float>(rounder() + size) - bits_as<float>(rounder());
    return sign | bits_as<u32>(subnormal) >> 16;
  }

  /// Rounds to the nearest even code. A finite value stays finite.
  [[nodiscard]] WL_INLINE u8 narrow(u16 bits) const {
    const u32 sign = bits >> 8 & 0x80U, size = bits & 0x7FFFU;
    if (size >= 0x7F80) return 0x7F;
    if (size < exponent_offset() + 0x80) {
      const float sum = bits_as<float>(size << 16) + bits_as<float>(rounder());
      return sign | (bits_as<u32>(sum) - rounder());
    }
    const u32 below_half = (1U << (dropped_bits() - 1)) - 1, is_odd = size >> dropped_bits() & 1;
    const u32 code = (size - exponent_offset() + below_half + is_odd) >> dropped_bits();
    return sign | lesser(code, largest());
  }

 private:
  [[nodiscard]] WL_INLINE u32 dropped_bits() const { return 7 - fraction_bits; }
  [[nodiscard]] WL_INLINE u32 bias() const { return fraction_bits == 3 ? 7 : 15; }
  [[nodiscard]] WL_INLINE u32 largest() const { return fraction_bits == 3 ? 0x7E : 0x7B; }
  /// The difference between the two biases, in the place of bfloat16's exponent.
  [[nodiscard]] WL_INLINE u32 exponent_offset() const { return (127 - bias()) << 7; }
  /// The bits of the power of two whose last place, as a float, is the smallest float8 value.
  [[nodiscard]] WL_INLINE u32 rounder() const { return (127 + 24 - bias() - fraction_bits) << 23; }
};

}  // namespace widelane
