// Codes what prediction leaves. The residuals in the two rows above, and in the plane before, say
// how large one is likely to be. That picks a table, and how many low bits travel plainly.
#pragma once

#include "codec/bounded/tables.hpp"
#include "codec/entropy/rans.hpp"

namespace widelane::WL_LEVEL {

/// 0, -1, 1, -2 ... become 0, 1, 2, 3 ...
WL_DEVICE Lanes fold_sign(const Lanes& value) { return (value << 1) ^ shift_signed(value, 31); }
WL_DEVICE Lanes unfold_sign(const Lanes& folded) { return (folded >> 1) ^ (0U - (folded & 1U)); }

inline constexpr u32 kMostSpread = 27;

/// A folded residual as its neighbours count it: sixteen of these stay below 2^31.
WL_DEVICE Lanes size_of_residual(const Lanes& folded) {
  return least(folded, (1U << kMostSpread) - 1);
}

struct Context {
  Lanes table;
  Lanes plain_bits;

  /// From the sizes of the residuals one and two rows above, and of one more that is near.
  WL_DEVICE Context(const Lanes& above, const Lanes& higher, const Lanes& near) {
    const Lanes column = above + above + higher;
    const Lanes total = left_neighbour(column) + right_neighbour(column) + column + column;
    const Lanes half_octave = (float_bits(total + (near << 2) + 3U) >> 22) - 257U;
    const Lanes halvings = (greatest(half_octave, 8U) - 8U) >> 1;
    // The sizes have reached their cap, and the residual may be anything.
    const Mask unknown = half_octave >= 58U;
    table = select(unknown, bounded::kTables - 1, half_octave - halvings - halvings);
    plain_bits = select(unknown, kMostSpread, halvings);
  }

  /// The plain bits that share the symbol's step.
  [[nodiscard]] WL_DEVICE Lanes low_bits() const {
    return least(plain_bits, 16 - bounded::kPrecision);
  }
};

WL_DEVICE Lanes low_part(const Lanes& value, const Lanes& bits) {
  return value - ((value >> bits) << bits);
}

/// Rounded down, and 0 for 0. Clearing the second bit keeps the conversion from rounding up.
WL_DEVICE Lanes log2_lanes(const Lanes& value) {
  const Lanes half = value >> 1;
  return greatest(float_bits(half & ((half >> 1) ^ ~0U)) >> 23, 126U) - 126U;
}

WL_DEVICE void put_residual(RansEncoder& encoder, const Code* codes, const Mask& present,
                            const Context& context, const Lanes& folded) {
  using namespace bounded;
  const Codes code =
      look_up(codes, context.table * kSymbols + least(folded >> context.plain_bits, kEscape));
  const Lanes low_bits = context.low_bits();
  const Mask escaped = (code.packed & kCodeEscapes) != 0U;
  if (any(present & (escaped | (context.plain_bits != low_bits)))) {
    const Lanes upper = folded >> low_bits;
    const Lanes count =
        select(present, select(escaped, log2_lanes(upper), context.plain_bits - low_bits), 0U);
    const Lanes middle = low_part(upper, count);
    if (any(count >= 17U)) encoder.put_lane_bits(middle >> 16, greatest(count, 16U) - 16U);
    encoder.put_lane_bits(middle & 0xFFFFU, least(count, 16U));
    if (any(present & escaped)) encoder.put_bits(present & escaped, count, 5);
  }
  encoder.put_code_and_bits<kPrecision>(present, code, low_part(folded, low_bits), low_bits);
}

/// Takes one step, or else tops the decoder up and takes at most four. Absent lanes get zero.
WL_DEVICE Lanes take_residual(RansDecoder& decoder, const u32* slots, const Mask& present,
                              const Context& context) {
  using namespace bounded;
  const Lanes low_bits = context.low_bits();
  const Lanes low = low_part(decoder.state(), low_bits);
  const Lanes entry =
      gather(slots, context.table * kSlots + ((decoder.state() >> low_bits) & (kSlots - 1)));
  decoder.take_symbol(present, low_bits + kPrecision, (entry >> 8) & (kSlots - 1), entry >> 22);
  Lanes upper = entry & 0xFFU;
  const Mask escaped = upper == kEscape;
  if (any(present & (escaped | (context.plain_bits != low_bits)))) {
    decoder.top_up();
    Lanes count = select(present, context.plain_bits - low_bits, 0U);
    if (any(present & escaped)) {
      count = select(present & escaped, decoder.take_bits(present & escaped, 5), count);
    }
    upper = (select(escaped, 1U, upper) << count) | decoder.take_lane_bits(least(count, 16U));
    if (any(count >= 17U))
      upper = upper | (decoder.take_lane_bits(greatest(count, 16U) - 16U) << 16);
  }
  return select(present, (upper << low_bits) | low, 0U);
}

}  // namespace widelane::WL_LEVEL
