// What the float coder assumes of each column, and how an encoder chooses that from a sample of
// rows.
#pragma once

#include "codec/lossless/rows.hpp"
#include "codec/lossless/tables.hpp"

namespace widelane::WL_LEVEL {

/// What a loop over rows may take for granted. Dense and sparse tiles are whole.
enum class Rows : u8 { kDense, kSparse, kAny };

/// The two fields that a chunk stores for a column, unpacked.
template <Number kNumber>
struct ColumnModel {
  Lanes table;
  Lanes window;      ///< Added to a symbol's place in the head: the usual sign, and an exponent.
  Lanes zero_slots;  ///< Sparse tiles: the slots of both zeros,
  Lanes negative_slots;  ///< and, among them and first, those of -0.

  WL_DEVICE static ColumnModel of(const Lanes& shape, const Lanes& zeros) {
    constexpr u32 kHeadBits = FloatFormat<kNumber>::kHeadBits;
    const Lanes level = zeros >> 1;
    const Lanes zero_slots = select(level == 0U, 0U, (level << 3) + 7U);
    return {shape >> 12, (((shape >> 11) & 1U) << (kHeadBits - 1)) + ((shape & 0x7FFU) << 7),
            zero_slots, select((zeros & 1U) == 0U, 0U, zero_slots >> 1)};
  }
};

/// Sums over at most 255 rows of one column. Magnitudes are in eighths of an octave.
template <Number kNumber>
class ColumnSample {
 public:
  WL_DEVICE void add(const Mask& present, const Lanes& leading, const Lanes& trailing) {
    using Format = FloatFormat<kNumber>;
    const Lanes magnitude = leading & (Format::kSign - 1);
    const Lanes eighths = magnitude >> (Format::kTailBits + 4);
    const Lanes sign = leading >> (Format::kWordBits - 1);
    const Mask zero = (magnitude | trailing) == 0U;
    counts_ =
        counts_ + select(zero, select(present, (sign << 24) + (1U << 16), 0U), (sign << 8) + 1U);
    sum_ = sum_ + eighths;
    squares_ = squares_ + eighths * eighths;
  }

  [[nodiscard]] WL_DEVICE Lanes zeros() const { return (counts_ >> 16) & 0xFFU; }

  /// table << 12 | usual sign << 11 | exponent. tools/train_tables.py trains on these classes.
  [[nodiscard]] WL_DEVICE Lanes choose_shape() const {
    constexpr u32 kOctavesBelow = 9;
    const Lanes count = select(live() == 0U, 1U, live());
    const Lanes negative = (counts_ >> 8) & 0xFFU;
    const Mask flip = count < negative + negative;
    const Lanes minority = select(flip, count - negative, negative) * 100U;
    const Lanes spread = count * squares_ - sum_ * sum_;  // The variance times 64 count^2.
    const Lanes unit = count * count;
    Lanes kind = select((minority < count) & (spread >= unit * 102U), 7U, 4U);
    kind = select(spread < unit * 51U, select(spread < unit * 13U, 6U, 5U), kind);
    kind = select(minority >= count * 15U, select(minority >= count * 28U, 2U, 3U), kind);
    kind = select(minority >= count * 39U, select(spread < unit * 198U, 0U, 1U), kind);
    const Lanes half_octaves = divide(sum_, count << 2);
    const Lanes octaves = half_octaves >> 1;
    return (kind << 13) | ((half_octaves & 1U) << 12) | select(flip, 1U << 11, 0U) |
           select(octaves < kOctavesBelow, 0U, octaves - kOctavesBelow);
  }

  /// The share of zeros in 128ths << 1 | whether some are negative.
  [[nodiscard]] WL_DEVICE Lanes choose_zeros() const {
    const Lanes seen = zeros() + live();
    const Lanes level = divide(zeros() * 127U, select(seen == 0U, 1U, seen));
    return (select(level == 0U, 1U, level) << 1) | select((counts_ >> 24) == 0U, 0U, 1U);
  }

 private:
  [[nodiscard]] WL_DEVICE Lanes live() const { return counts_ & 0xFFU; }

  Lanes counts_ = 0U;  // A byte each, from the lowest: non-zero, negative, zero, negative zero.
  Lanes sum_ = 0U;
  Lanes squares_ = 0U;
};

/// Each lane's two shapes as 16 bits each; in a sparse tile, then its two shares of zeros as a byte
/// each.
WL_DEVICE u32 float_model_bytes(bool sparse) { return kLanes * (sparse ? 6 : 4); }

}  // namespace widelane::WL_LEVEL
