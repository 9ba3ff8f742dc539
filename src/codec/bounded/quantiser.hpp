// How the encoder chooses a tile's quantiser: it takes the widest step that keeps every number
// within the bound.
#pragma once

#include "codec/bounded/stage.hpp"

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
  /// The bound's log2, rounded down. The bound must not be zero.
  [[nodiscard]] WL_DEVICE int log2() const {
    return static_cast<int>(top_bit(significand_)) + exponent_;
  }
  /// The bound in units of 2^power, rounded down and capped at `most`.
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

/// The range of the exponent fields in a tile of floats.
struct FloatRange {
  u32 highest = 0;          ///< The highest field, leaving out the top two of the dtype.
  u32 highest_rounded = 0;  ///< The highest field that is at most `most_rounded`.
  u32 finest = 0;   ///< The highest field whose ulp divides all the numbers that `highest` covers.
  u64 filler = 0;   ///< The bits of one of the first numbers above `most_rounded`.
  u64 special = 0;  ///< The bits of one of the first numbers in the top two fields.
};

inline constexpr u32 kNoField = 0xFFFF;

/// Stages one word for each number. Its low half is the exponent field, and its high half is the
/// field whose ulp equals the number's lowest set bit.
WL_DEVICE void read_fields(const NumberType& type, bool keeps_signed_zero, const PanelRow& first,
                           u32 rows, ReadStage& stage) {
  const u32 fraction_bits = type.encoding.fraction_bits;
  const u32 most = type.highest_binade();
  with_bits(type.bytes, [&]<class Bits>(Bits) {
    stage.read<Bits>(first, rows, [=](Bits bits) -> u32 {
      using Level = LevelOf<Bits>;
      const Level magnitude = bits & (FloatLevels<Bits>::kSign - 1);
      const auto field = static_cast<u32>(magnitude >> fraction_bits);
      const Level marked = magnitude | Level{1} << fraction_bits;
      const u32 finest = greater(field, 1U) + top_bit(marked & -marked);
      if (magnitude == 0) return bits != 0 && keeps_signed_zero ? 0 : kNoField << 16;
      return field | (field > most ? kNoField : finest) << 16;
    });
  });
}

WL_DEVICE FloatRange range_of(const PanelRows& rows, const NumberType& type, u32 most_rounded,
                              bool keeps_signed_zero, ReadStage& stage) {
  const u32 most = type.highest_binade();
  FloatRange range;
  Lanes highest = 1U;
  Lanes highest_rounded = 1U;
  Lanes finest = kNoField;
  rows.each_batch(ReadStage::kRows, [&](const PanelRow& first, u32 count, u32 /*index*/) {
    read_fields(type, keeps_signed_zero, first, count, stage);
    Lanes all = 0U;
    stage.each_run(first, count, [&](u32 /*row*/, u32 /*k*/, const Lanes& both) WL_LAMBDA {
      const Lanes fields = both & kNoField;
      finest = least(finest, both >> 16);
      all = greatest(all, fields);
      highest = greatest(highest, select(fields < most + 1, fields, 0U));
      highest_rounded = greatest(highest_rounded, select(fields < most_rounded + 1, fields, 0U));
    });
    const auto note_first = [&](u64& found, u32 past) {
      if (found != 0 || !any(all >= past + 1)) return;
      stage.each_run(first, count, [&](u32 row, u32 k, const Lanes& both) {
        const u32 lanes = max_across(select((both & kNoField) >= past + 1, lane_index() + 1U, 0U));
        if (found != 0 || lanes == 0) return;
        found = bits_at(first.run(k).bytes + row * first.pitch + (lanes - 1) * first.stride,
                        type.bytes);
      });
    };
    note_first(range.filler, most_rounded);
    note_first(range.special, most);
  });
  range.highest = max_across(highest);
  range.highest_rounded = max_across(highest_rounded);
  range.finest = ~max_across(finest ^ ~0U);
  return range;
}

WL_DEVICE Quantiser choose_quantiser(const PanelRows& rows, const NumberType& type,
                                     const Bound& bound, ReadStage& stage) {
  const Encoding& encoding = type.encoding;
  const u64 most_step = type.most_step();
  if (!encoding.is_float()) return {2 * bound.in_units(0, (most_step - 1) / 2) + 1, 0, 0};

  const int most_binade = static_cast<int>(type.highest_binade());
  // Floats with field f are 2^(f - offset) apart. Rounding needs that to be within twice the bound.
  const int offset = (most_binade + 1) / 2 + encoding.fraction_bits;
  const u32 most_rounded =
      bound.is_zero() ? 0 : greater(lesser(bound.log2() + 1 + offset, most_binade), 0);
  const FloatRange range = range_of(rows, type, most_rounded, bound.is_zero(), stage);
  const auto units = [&](u32 field) {
    return bound.in_units(static_cast<int>(field) - offset, most_step);
  };
  if (range.finest >= range.highest) {
    // All numbers are multiples of one power of two, the grain, as integers are. So the step can be
    // an odd number of grains, whose rounding boundaries fall between two possible values.
    const u32 grain = lesser<u32>(range.finest - range.highest, encoding.fraction_bits + 2);
    const u64 odd = lesser(2 * units(range.highest + grain) + 1, most_step >> grain);
    return {greater(odd << grain, units(range.highest - 1)), range.special, range.highest};
  }
  if (most_rounded == 0) return {1, 0, 0};
  return {units(range.highest_rounded - 1), range.filler, range.highest_rounded};
}

}  // namespace widelane::WL_LEVEL
