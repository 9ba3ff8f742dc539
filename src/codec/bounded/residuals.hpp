// Context modelling and rANS coding of prediction residuals. The residuals in the two rows above,
// and in the previous plane, predict how large a residual is. That context selects a frequency
// table, and the number of low bits that are stored raw.
#pragma once

#include "codec/bounded/tables.hpp"
#include "codec/entropy/rans.hpp"

namespace widelane::WL_LEVEL {

/// Zigzag encoding: 0, -1, 1, -2 ... become 0, 1, 2, 3 ...
WL_DEVICE Lanes fold_sign(const Lanes& value) { return (value << 1) ^ shift_signed(value, 31); }
WL_DEVICE Lanes unfold_sign(const Lanes& folded) { return (folded >> 1) ^ (0U - (folded & 1U)); }

inline constexpr u32 kMostSpread = 27;

/// A zigzag residual as it counts in its neighbours' contexts. It is capped so that a sum of
/// sixteen stays below 2^31.
WL_DEVICE Lanes size_of_residual(const Lanes& folded) {
  return least(folded, (1U << kMostSpread) - 1);
}

/// The most raw bits that fit in the same rANS step as a symbol.
inline constexpr u32 kMostLowBits = 16 - bounded::kPrecision;

/// A residual's context: the logarithm, in half-octaves, of a weighted sum of the residuals one and
/// two rows above, their left and right neighbours, and one more that is `near`.
WL_DEVICE Lanes context_of(const Lanes& above, const Lanes& higher, const Lanes& near) {
  const Lanes column = above + above + higher;
  const Lanes total = left_neighbour(column) + right_neighbour(column) + 3U;
  return (float_bits(total + (column << 1) + (near << 2)) >> 22) - 257U;
}

/// How a residual is coded in a context.
struct Coding {
  Lanes table;
  Lanes plain_bits;

  /// The fast path. Its result is right if there are at most kMostLowBits raw bits. Otherwise it is
  /// only guaranteed to be a valid table index.
  WL_DEVICE static Coding usual(const Lanes& context) {
    const Lanes halvings = (greatest(context, 8U) - 8U) >> 1;
    return {context - halvings - halvings, halvings};
  }

  WL_DEVICE static Coding of(const Lanes& context) {
    const Coding coding = usual(context);
    // The sizes have reached their cap, and the residual may be anything.
    const Mask unknown = context >= 58U;
    return {select(unknown, bounded::kTables - 1, coding.table),
            select(unknown, kMostSpread, coding.plain_bits)};
  }

  [[nodiscard]] WL_DEVICE Mask has_middle_bits() const { return plain_bits >= kMostLowBits + 1; }
};

WL_DEVICE Lanes low_part(const Lanes& value, const Lanes& bits) {
  return value - ((value >> bits) << bits);
}

/// Each lane's log2, rounded down, with 0 for 0. Clearing the second-highest bit keeps the
/// conversion to float from rounding up.
WL_DEVICE Lanes log2_lanes(const Lanes& value) {
  const Lanes half = value >> 1;
  return greatest(float_bits(half & ((half >> 1) ^ ~0U)) >> 23, 126U) - 126U;
}

/// A residual whose table entry has been looked up. Most are encoded in a single rANS step.
struct Residual {
  Lanes context;
  Lanes folded;
  Lanes plain_bits;
  Codes code;

  WL_DEVICE static Residual of(const Code* codes, const Coding& coding, const Lanes& context,
                               const Lanes& folded) {
    const Lanes symbol = least(folded >> coding.plain_bits, bounded::kEscape);
    return {context, folded, coding.plain_bits,
            look_up(codes, coding.table * bounded::kSymbols + symbol)};
  }

  WL_DEVICE void put_in_one_step(RansEncoder& encoder, const Mask& present) const {
    encoder.put_code_and_bits<bounded::kPrecision>(present, code, low_part(folded, plain_bits),
                                                   plain_bits);
  }

  WL_DEVICE void put(RansEncoder& encoder, const Code* codes, const Mask& present) const {
    Residual exact = of(codes, Coding::of(context), context, folded);
    const Lanes low_bits = least(exact.plain_bits, kMostLowBits);
    const Mask escaped = present & ((exact.code.packed & bounded::kCodeEscapes) != 0U);
    if (any(escaped | (exact.plain_bits != low_bits))) {
      const Lanes upper = folded >> low_bits;
      const Lanes count =
          select(escaped, log2_lanes(upper), select(present, exact.plain_bits - low_bits, 0U));
      const Lanes middle = low_part(upper, count);
      if (any(count >= 17U)) encoder.put_lane_bits(middle >> 16, greatest(count, 16U) - 16U);
      encoder.put_lane_bits(middle & 0xFFFFU, least(count, 16U));
      if (any(escaped)) encoder.put_bits(escaped, count, 5);
    }
    exact.plain_bits = low_bits;
    exact.put_in_one_step(encoder, present);
  }
};

/// Decodes a residual, usually in one rANS step. Otherwise it calls top_up() and takes at most four
/// steps. Lanes that are not `present` get zero.
WL_DEVICE Lanes take_residual(RansDecoder& decoder, const u32* slots, const Mask& present,
                              const Lanes& context) {
  using namespace bounded;
  const Lanes state = decoder.state();
  const auto entry_in = [&](const Lanes& table, const Lanes& low_bits) WL_LAMBDA {
    return gather(slots, table * kSlots + ((state >> low_bits) & (kSlots - 1)));
  };
  Coding coding = Coding::usual(context);
  Lanes low_bits = coding.plain_bits;
  Lanes entry = entry_in(coding.table, low_bits);
  Lanes upper = entry & 0xFFU;
  const auto take_symbol = [&]() WL_LAMBDA {
    decoder.take_slots(present, (state >> low_bits) >> kPrecision, (entry >> 8) & (kSlots - 1),
                       entry >> 22);
  };
  if (any(present & ((upper == kEscape) | coding.has_middle_bits()))) {
    decoder.top_up();
    coding = Coding::of(context);
    low_bits = least(coding.plain_bits, kMostLowBits);
    entry = entry_in(coding.table, low_bits);
    take_symbol();
    const Mask escaped = present & ((entry & 0xFFU) == kEscape);
    Lanes count = select(present, coding.plain_bits - low_bits, 0U);
    if (any(escaped)) count = select(escaped, decoder.take_bits(escaped, 5), count);
    upper =
        (select(escaped, 1U, entry & 0xFFU) << count) | decoder.take_lane_bits(least(count, 16U));
    if (any(count >= 17U))
      upper = upper | (decoder.take_lane_bits(greatest(count, 16U) - 16U) << 16);
  } else {
    take_symbol();
  }
  return select(present, state + ((upper - (state >> low_bits)) << low_bits), 0U);
}

}  // namespace widelane::WL_LEVEL
