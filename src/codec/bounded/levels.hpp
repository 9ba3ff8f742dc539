// Numbers to levels and back. A level is an integer, and neighbouring levels stand for neighbouring
// values. Every step here is exact integer arithmetic, so the bound needs no check afterwards.
#pragma once

#include <type_traits>

#include "codec/entropy/lanes.hpp"
#include "core/dtype.hpp"

namespace widelane::WL_LEVEL {

/// What holds the level of a number whose bits are a T, in two's complement.
template <class T>
using LevelOf = std::conditional_t<sizeof(T) == 8, u64, u32>;

/// What a chunk stores of its levels' meaning.
struct Ladder {
  u64 step;
  u64 filler;  ///< Floats: the bits of one number, such as NaN, that has a level near the others.
  u32 binade;  ///< Floats: the highest exponent field that is rounded, or 0 for none.
};

template <class Word>
WL_DEVICE bool is_negative(Word word) {
  return static_cast<std::make_signed_t<Word>>(word) < 0;
}

/// For a word that is not zero.
template <class Word>
WL_DEVICE u32 top_bit(Word word) {
#ifdef __CUDA_ARCH__
  return sizeof word == 8 ? 63 - __clzll(word) : 31 - __clz(word);
#else
  return sizeof word == 8 ? 63 - __builtin_clzll(word) : 31 - __builtin_clz(word);
#endif
}

/// Divides by multiplying, and rounds up from a remainder of more than (divisor - 1) / 2.
template <class Word>
class Rounder {
 public:
  WL_DEVICE explicit Rounder(Word divisor) : divisor_(divisor), reciprocal_(~Word{0} / divisor) {}

  [[nodiscard]] WL_DEVICE Word nearest(Word value) const {
    using Product = std::conditional_t<sizeof(Word) == 8, __uint128_t, u64>;
    auto quotient = static_cast<Word>(Product{value} * reciprocal_ >> 8 * sizeof(Word));
    Word rest = value - quotient * divisor_;
    if (rest >= divisor_) {
      ++quotient;
      rest -= divisor_;
    }
    return quotient + (rest > (divisor_ - 1) / 2 ? 1 : 0);
  }

 private:
  Word divisor_;
  Word reciprocal_;
};

/// Level n is n steps, or the end of the dtype's range if that is nearer to zero.
template <class T>
class IntegerLevels {
 public:
  using Bits = T;
  using Level = LevelOf<T>;
  static constexpr bool kIsFloat = false;

  WL_DEVICE static bool accepts(const Ladder& ladder, const Encoding& /*encoding*/) {
    return ladder.step >= 1 && ladder.step <= kMostStep;
  }
  static constexpr u64 kMostStep = sizeof(T) < 4 ? u64{1} << 20 : ~Level{0};

  WL_DEVICE IntegerLevels(const Ladder& ladder, const Encoding& encoding)
      : step_(static_cast<Level>(ladder.step)),
        sign_(encoding.is_signed ? Level{1} << (8 * sizeof(T) - 1) : 0),
        largest_(static_cast<T>(sign_ - 1)),
        most_steps_(largest_ / step_),
        rounder_(step_) {}

  [[nodiscard]] WL_DEVICE Level level_of(T bits) const {
    const Level value = (bits ^ sign_) - sign_;
    if (step_ == 1) return value;
    const bool negative = (bits & sign_) != 0;
    const Level steps = rounder_.nearest(negative ? -value : value);
    return negative ? -steps : steps;
  }

  [[nodiscard]] WL_DEVICE T number_of(Level level) const {
    const bool negative = sign_ != 0 && is_negative(level);
    const Level steps = negative ? -level : level;
    const Level end = negative ? sign_ : largest_;
    return static_cast<T>(steps > most_steps_ ? end : level * step_);
  }

 private:
  Level step_;
  Level sign_;
  Level largest_;
  Level most_steps_;
  Rounder<Level> rounder_;
};

/// The unit is the spacing of floats in the ladder's binade, so that every whole number of units up
/// to that binade's end is a float. Level n is n steps, until `edge_`, which is that end. From
/// there each float has a level of its own, infinities and NaNs included.
template <class T>
class FloatLevels {
 public:
  using Bits = T;
  using Level = LevelOf<T>;
  static constexpr bool kIsFloat = true;
  static constexpr Level kSign = Level{1} << (8 * sizeof(T) - 1);

  /// The edge must be finite.
  WL_DEVICE static u32 highest_binade(const Encoding& encoding) {
    return static_cast<u32>(kSign >> encoding.fraction_bits) - 3;
  }
  /// With this step, all that is short of the edge rounds to zero.
  WL_DEVICE static u64 most_step(const Encoding& encoding) {
    return u64{4} << encoding.fraction_bits;
  }
  WL_DEVICE static bool accepts(const Ladder& ladder, const Encoding& encoding) {
    return ladder.step >= 1 && ladder.step <= most_step(encoding) &&
           ladder.binade <= highest_binade(encoding);
  }

  WL_DEVICE FloatLevels(const Ladder& ladder, const Encoding& encoding)
      : step_(static_cast<Level>(ladder.step)),
        edge_(ladder.binade == 0 ? 0 : ceil_div(Level{2} << encoding.fraction_bits, step_)),
        edge_bits_(ladder.binade == 0 ? 0 : Level{ladder.binade + 1} << encoding.fraction_bits),
        rounder_(2 * step_),
        binade_(ladder.binade),
        fraction_bits_(encoding.fraction_bits),
        filler_(static_cast<T>(ladder.filler)) {}

  [[nodiscard]] WL_DEVICE Level level_of(T bits) const {
    const Level magnitude = bits & (kSign - 1);
    const u32 field = greater(static_cast<u32>(magnitude >> fraction_bits_), 1U);
    const Level significand = magnitude - (Level{field - 1} << fraction_bits_);
    const Level half_units = 2 * significand >> lesser<u32>(binade_ - field, 8 * sizeof(Level) - 1);
    const bool exact = magnitude >= edge_bits_;
    const Level steps = exact ? magnitude - edge_bits_ + edge_ : rounder_.nearest(half_units);
    if (exact && bits == filler_ && edge_ != 0) return -edge_;
    if ((bits & kSign) == 0) return steps;
    return steps >= edge_ ? ~steps : -steps;
  }

  [[nodiscard]] WL_DEVICE T number_of(Level level) const {
    const bool negative = is_negative(level);
    const Level steps = negative ? -level : level;
    const Level units = steps * step_;
    const u32 shift = lesser(fraction_bits_ - top_bit(units | 1), binade_ - 1) % (8 * sizeof units);
    const Level rounded = (Level{binade_ - 1 - shift} << fraction_bits_) + (units << shift);
    const Level exact = (negative ? ~level : level) - edge_ + edge_bits_;
    const Level magnitude = steps >= edge_ ? exact : steps == 0 ? 0 : rounded;
    if (negative && steps == edge_) return filler_;
    return static_cast<T>((magnitude & (kSign - 1)) | (negative ? kSign : 0));
  }

 private:
  Level step_;
  Level edge_;
  Level edge_bits_;
  Rounder<Level> rounder_;
  u32 binade_;
  u32 fraction_bits_;
  T filler_;
};

/// Calls `use` with the class of levels for such numbers as a template argument.
template <class Use>
auto with_levels(u32 number_bytes, const Encoding& encoding, Use use) {
  const auto sized = [&]<class T>(T) {
    if (!encoding.is_float()) return use.template operator()<IntegerLevels<T>>();
    return use.template operator()<FloatLevels<T>>();
  };
  if (number_bytes == 1) return sized(u8{});
  if (number_bytes == 2) return sized(u16{});
  return number_bytes == 4 ? sized(u32{}) : sized(u64{});
}

}  // namespace widelane::WL_LEVEL
