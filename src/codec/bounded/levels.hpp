// Quantisation of numbers to integer levels, and back. Neighbouring levels stand for neighbouring
// values. Every step is exact integer arithmetic, so the bound holds by construction and needs no
// check afterwards.
#pragma once

#include <type_traits>

#include "codec/entropy/lanes.hpp"
#include "core/dtype.hpp"

namespace widelane::WL_LEVEL {

/// The type that holds, in two's complement, the level of a number whose bits are a T.
template <class T>
using LevelOf = std::conditional_t<sizeof(T) == 8, u64, u32>;

template <class Word>
WL_DEVICE bool is_negative(Word word) {
  return static_cast<std::make_signed_t<Word>>(word) < 0;
}

/// The index of the highest set bit. The word must not be zero.
template <class Word>
WL_DEVICE u32 top_bit(Word word) {
#ifdef __CUDA_ARCH__
  return sizeof word == 8 ? 63 - __clzll(word) : 31 - __clz(word);
#else
  return sizeof word == 8 ? 63 - __builtin_clzll(word) : 31 - __builtin_clz(word);
#endif
}

/// The parameters that map a chunk's levels to values, as the chunk stores them.
struct Quantiser {
  u64 step;
  /// For floats: the bits of one value, such as NaN, that is given a level close to the ordinary
  /// ones so that it is cheap to code.
  u64 filler;
  u32 binade;  ///< For floats: the highest exponent field that is rounded, or 0 if none is.
};

struct NumberType {
  u32 bytes;
  Encoding encoding;

  /// The highest binade that a quantiser may have. Its upper end must still be a finite number.
  [[nodiscard]] WL_DEVICE u32 highest_binade() const {
    return (1U << (8 * bytes - 1 - encoding.fraction_bits)) - 3;
  }
  /// The largest valid step. For floats it is so wide that the whole binade rounds to zero.
  [[nodiscard]] WL_DEVICE u64 most_step() const {
    if (encoding.is_float()) return u64{4} << encoding.fraction_bits;
    return bytes == 8 ? ~u64{0} : bytes == 4 ? ~0U : (2U << 8 * bytes) - 1;
  }
  [[nodiscard]] WL_DEVICE bool accepts(const Quantiser& quantiser) const {
    return quantiser.step >= 1 && quantiser.step <= most_step() &&
           quantiser.binade <= (encoding.is_float() ? highest_binade() : 0);
  }
};

/// A quantiser with its divisions precomputed, from which the Levels classes below are cheap to
/// construct.
struct Scale {
  NumberType type;
  Quantiser quantiser;
  u64 reciprocal;
  u64 steps;  ///< The number of steps up to a limit, which each Levels class defines.
};

/// Divides by multiplying with the reciprocal, and rounds up if the remainder exceeds (divisor - 1)
/// / 2.
template <class Word>
WL_DEVICE Word nearest_quotient(Word value, Word divisor, Word reciprocal) {
  using Product = std::conditional_t<sizeof(Word) == 8, __uint128_t, u64>;
  auto quotient = static_cast<Word>(Product{value} * reciprocal >> 8 * sizeof(Word));
  Word rest = value - quotient * divisor;
  if (rest >= divisor) {
    ++quotient;
    rest -= divisor;
  }
  return quotient + (rest > (divisor - 1) / 2 ? 1 : 0);
}

template <class T>
WL_DEVICE LevelOf<T> sign_bit(const NumberType& type) {
  return type.encoding.is_signed ? LevelOf<T>{1} << (8 * sizeof(T) - 1) : 0;
}

/// Levels for integers. Level n stands for n steps, clamped to the dtype's range.
template <class T>
class IntegerLevels {
 public:
  using Bits = T;
  using Level = LevelOf<T>;

  WL_DEVICE static Scale scale(const NumberType& type, const Quantiser& quantiser) {
    const auto step = static_cast<Level>(quantiser.step);
    return {type, quantiser, ~Level{0} / step, static_cast<T>(sign_bit<T>(type) - 1) / step};
  }

  WL_DEVICE explicit IntegerLevels(const Scale& scale)
      : step_(scale.quantiser.step),
        reciprocal_(scale.reciprocal),
        sign_(sign_bit<T>(scale.type)),
        most_steps_(scale.steps) {}

  [[nodiscard]] WL_DEVICE Level level_of(T bits) const {
    const bool negative = (bits & sign_) != 0;
    const Level steps = nearest_quotient<Level>(negative ? -bits : bits, step_, reciprocal_);
    return negative ? -steps : steps;
  }

  [[nodiscard]] WL_DEVICE T number_of(Level level) const {
    const bool negative = (level & sign_) != 0;
    const Level end = negative ? sign_ : sign_ - 1;
    return (negative ? -level : level) > most_steps_ ? end : level * step_;
  }

 private:
  Level step_;
  Level reciprocal_;
  Level sign_;
  Level most_steps_;
};

/// The same as IntegerLevels in fewer instructions, for integers of 8 and 16 bits, which have
/// headroom in a word. The step must be odd.
template <class T>
class SmallIntegerLevels {
 public:
  using Bits = T;
  using Level = u32;

  WL_DEVICE static Scale scale(const NumberType& type, const Quantiser& quantiser) {
    const u32 bits = sizeof(T) == 1 ? kByteShift : 31 + top_bit(quantiser.step);
    return {type, quantiser, ceil_div(u64{1} << bits, quantiser.step),
            ceil_div<u32>(sign_bit<T>(type), quantiser.step)};
  }

  WL_DEVICE explicit SmallIntegerLevels(const Scale& scale)
      : step_(scale.quantiser.step),
        reciprocal_(scale.reciprocal),
        sign_(sign_bit<T>(scale.type)),
        steps_below_zero_(scale.steps) {}

  [[nodiscard]] WL_DEVICE Level level_of(T bits) const {
    const u32 raised = (bits ^ sign_) + (steps_below_zero_ * step_ - sign_ + step_ / 2);
    if (sizeof(T) == 1) return (raised * reciprocal_ >> kByteShift) - steps_below_zero_;
    return (static_cast<u32>(u64{2 * raised} * reciprocal_ >> 32) >> top_bit(step_)) -
           steps_below_zero_;
  }

  [[nodiscard]] WL_DEVICE T number_of(Level level) const {
    const int lowest = -static_cast<int>(sign_);
    const int highest = lowest + static_cast<T>(~0U);
    return static_cast<T>(lesser(greater(static_cast<int>(level * step_), lowest), highest));
  }

 private:
  // A biased byte times the step is below 2^kByteShift, so a 32-bit product with the reciprocal
  // gives the exact quotient.
  static constexpr u32 kByteShift = 20;

  u32 step_;
  u32 reciprocal_;
  u32 sign_;
  u32 steps_below_zero_;
};

/// Levels for floats. A step is counted in ulps of the quantiser's binade, so every multiple of it
/// up to the end of that binade is exactly a float. Level n stands for n steps, up to level
/// `edge_`, which is that end. From there on each float has its own level, including infinities and
/// NaNs.
template <class T>
class FloatLevels {
 public:
  using Bits = T;
  using Level = LevelOf<T>;
  static constexpr Level kSign = Level{1} << (8 * sizeof(T) - 1);

  WL_DEVICE static Scale scale(const NumberType& type, const Quantiser& quantiser) {
    const auto step = static_cast<Level>(quantiser.step);
    return {type, quantiser, ~Level{0} / (2 * step),
            quantiser.binade == 0 ? 0 : ceil_div(Level{2} << type.encoding.fraction_bits, step)};
  }

  WL_DEVICE explicit FloatLevels(const Scale& scale)
      : step_(scale.quantiser.step),
        reciprocal_(scale.reciprocal),
        binade_(scale.quantiser.binade),
        fraction_bits_(sizeof(T) == 8   ? 52
                       : sizeof(T) == 4 ? 23
                                        : scale.type.encoding.fraction_bits),
        edge_(scale.steps),
        edge_bits_(binade_ == 0 ? 0 : Level{binade_ + 1} << fraction_bits_),
        filler_(static_cast<T>(scale.quantiser.filler)) {}

  [[nodiscard]] WL_DEVICE Level level_of(T bits) const {
    const Level magnitude = bits & (kSign - 1);
    const u32 field = greater(static_cast<u32>(magnitude >> fraction_bits_), 1U);
    const Level significand = magnitude - (Level{field - 1} << fraction_bits_);
    const Level half_units = 2 * significand >> lesser<u32>(binade_ - field, 8 * sizeof(Level) - 1);
    const bool exact = magnitude >= edge_bits_;
    const Level steps = exact ? magnitude - edge_bits_ + edge_
                              : nearest_quotient<Level>(half_units, 2 * step_, reciprocal_);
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
  Level reciprocal_;
  u32 binade_;
  u32 fraction_bits_;
  Level edge_;
  Level edge_bits_;
  T filler_;
};

/// Calls `use` with a value of the unsigned type that is as large as a number.
template <class Use>
WL_DEVICE auto with_bits(u32 number_bytes, Use use) {
  if (number_bytes == 1) return use(u8{});
  if (number_bytes == 2) return use(u16{});
  return number_bytes == 4 ? use(u32{}) : use(u64{});
}

/// Calls `use` with the class of levels for such numbers as a template argument.
template <class Use>
WL_DEVICE auto with_levels(const NumberType& type, Use use) {
  return with_bits(type.bytes, [&]<class T>(T) WL_LAMBDA {
    if (type.encoding.is_float()) return use.template operator()<FloatLevels<T>>();
    return use.template
    operator()<std::conditional_t<sizeof(T) < 4, SmallIntegerLevels<T>, IntegerLevels<T>>>();
  });
}

WL_DEVICE Scale scale_of(const NumberType& type, const Quantiser& quantiser) {
  return with_levels(type, [&]<class Levels>() { return Levels::scale(type, quantiser); });
}

}  // namespace widelane::WL_LEVEL
