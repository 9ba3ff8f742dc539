// The encoder's choice of levels for a tile: the widest step that keeps every number within the
// bound.
#pragma once

#include "codec/bounded/levels.hpp"
#include "codec/bounded/rows.hpp"

namespace widelane::WL_LEVEL {

/// A bound as significand * 2^exponent.
class Bound {
 public:
  WL_DEVICE explicit Bound(double value) {
    const auto bits = bits_as<u64>(value);
    const u64 field = greater<u64>(bits >> 52, 1);
    significand_ = bits - ((field - 1) << 52);
    exponent_ = static_cast<int>(field) - 1075;
  }

  [[nodiscard]] WL_DEVICE bool is_zero() const { return significand_ == 0; }
  /// Rounded down, for a bound that is not zero.
  [[nodiscard]] WL_DEVICE int log2() const {
    return static_cast<int>(top_bit(significand_)) + exponent_;
  }
  /// How many times 2^power fits in it, but no more than `most`.
  [[nodiscard]] WL_DEVICE u64 in_units(int power, u64 most) const {
    if (is_zero() || log2() < power) return 0;
    if (log2() - power > 63) return most;
    const int shift = exponent_ - power;
    return lesser(shift < 0 ? significand_ >> -shift : significand_ << shift, most);
  }

 private:
  u64 significand_;
  int exponent_;
};

/// The exponent fields in a tile of floats.
struct FloatRange {
  u32 highest = 0;          ///< Among the numbers short of the last two fields.
  u32 highest_rounded = 0;  ///< Among those up to `most_rounded`.
  u32 finest = 0;           ///< The field whose spacing divides all of the former.
  u64 filler = 0;           ///< The first number past `most_rounded`.
  u64 special = 0;          ///< The first number in the last fields.
};

template <class Bits>
WL_DEVICE FloatRange range_of(const PanelRows& rows, const Encoding& encoding, u32 most_rounded,
                              bool keeps_signed_zero) {
  using Levels = FloatLevels<Bits>;
  using Level = typename Levels::Level;
  constexpr u32 kNone = 0xFFFF;
  const u32 fraction_bits = encoding.fraction_bits;
  const u32 most = Levels::highest_binade(encoding);
  // A number's field, and above it the field whose spacing is the number's lowest bit.
  const auto fields_of = [=](Bits bits) -> u32 {
    const Level magnitude = bits & (Levels::kSign - 1);
    const auto field = static_cast<u32>(magnitude >> fraction_bits);
    const Level marked = magnitude | Level{1} << fraction_bits;
    const u32 finest = greater(field, 1U) + top_bit(marked & -marked);
    if (magnitude == 0) return bits != 0 && keeps_signed_zero ? 0 : kNone << 16;
    return field | (field > most ? kNone : finest) << 16;
  };
  const auto note_first = [&](u64& found, const Run& run, const Lanes& fields, u32 past) {
    if (found != 0 || !any(fields >= past + 1)) return;
    const u32 lane = kLanes - max_across(select(fields >= past + 1, kLanes - lane_index(), 0U));
    found = load<Bits>(run.bytes + lane * run.stride);
  };
  FloatRange range;
  Lanes highest = 0U;
  Lanes highest_rounded = 0U;
  Lanes finest = kNone;
  rows.each_row([&](const PanelRow& row) {
    RowLanes found;
    Lanes row_highest = 0U;
    WL_UNROLL
    for (u32 k = 0; k < kRowRuns; ++k) {
      const Lanes both = load_mapped<Bits>(row.run(k).bytes, row.counts[k], row.stride, fields_of);
      const Lanes fields = found.runs[k] = both & kNone;
      finest = least(finest, both >> 16);
      row_highest = greatest(row_highest, fields);
      highest = greatest(highest, select(fields < most + 1, fields, 0U));
      highest_rounded = greatest(highest_rounded, select(fields < most_rounded + 1, fields, 0U));
    }
    if (range.special != 0 || !any(row_highest >= (range.filler != 0 ? most : most_rounded) + 1))
      return;
    WL_UNROLL
    for (u32 k = 0; k < kRowRuns; ++k) {
      note_first(range.filler, row.run(k), found.runs[k], most_rounded);
      note_first(range.special, row.run(k), found.runs[k], most);
    }
  });
  range.highest = greater(max_across(highest), 1U);
  range.highest_rounded = greater(max_across(highest_rounded), 1U);
  range.finest = ~max_across(finest ^ ~0U);
  return range;
}

template <class Bits>
WL_DEVICE Ladder float_ladder(const PanelRows& rows, const Encoding& encoding, const Bound& bound) {
  using Levels = FloatLevels<Bits>;
  const int most_binade = static_cast<int>(Levels::highest_binade(encoding));
  // Floats with field f are 2^(f - offset) apart. Rounding needs that to be within twice the bound.
  const int offset = (most_binade + 1) / 2 + encoding.fraction_bits;
  const u32 most_rounded =
      bound.is_zero() ? 0 : greater(lesser(bound.log2() + 1 + offset, most_binade), 0);
  const FloatRange range = range_of<Bits>(rows, encoding, most_rounded, bound.is_zero());
  const u64 most_step = Levels::most_step(encoding);
  const auto units = [&](u32 field) {
    return bound.in_units(static_cast<int>(field) - offset, most_step);
  };
  if (range.finest >= range.highest) {
    // The numbers are multiples of one grain, as integers are, so half a step may fall between two.
    const u32 grain = lesser<u32>(range.finest - range.highest, encoding.fraction_bits + 2);
    const u64 odd = lesser(2 * units(range.highest + grain) + 1, most_step >> grain);
    return {greater(odd << grain, units(range.highest - 1)), range.special, range.highest};
  }
  if (most_rounded == 0) return {1, 0, 0};
  return {units(range.highest_rounded - 1), range.filler, range.highest_rounded};
}

template <class Levels>
WL_DEVICE Ladder choose_ladder(const PanelRows& rows, const Encoding& encoding, double bound) {
  if constexpr (Levels::kIsFloat) {
    return float_ladder<typename Levels::Bits>(rows, encoding, Bound(bound));
  } else {
    return {2 * Bound(bound).in_units(0, (Levels::kMostStep - 1) / 2) + 1, 0, 0};
  }
}

}  // namespace widelane::WL_LEVEL
