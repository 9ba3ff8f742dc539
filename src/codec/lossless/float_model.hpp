// The float coder's model of a tile, and how an encoder chooses it from a sample of the rows.
#pragma once

#include "codec/lossless/bitstreams.hpp"
#include "codec/lossless/float_rows.hpp"
#include "codec/lossless/tables.hpp"

namespace widelane::WL_LEVEL {

using lossless::FloatHead;
using lossless::FloatMode;

template <Number kNumber>
struct FloatModel {
  using Format = FloatFormat<kNumber>;

  FloatHead head;
  /// The shapes of the lane's two columns, 16 bits each. The low four bits of a shape select a code
  /// table. The rest is the window: the value that is subtracted from a head before it is coded.
  Lanes shapes;

  [[nodiscard]] WL_DEVICE Lanes window(u32 side) const {
    return (shapes << (16 - 16 * side)) & 0xFFF00000U;
  }
  [[nodiscard]] WL_DEVICE Lanes table(u32 side, const Mask& raw) const {
    return select(raw, lossless::kRawTable, (shapes >> 16 * side) & 15U);
  }
  [[nodiscard]] WL_DEVICE bool is_sparse() const { return head.mode == FloatMode::kSparse; }
  [[nodiscard]] WL_DEVICE u32 dropped_in_head() const { return dropped_above(Format::kTailBits); }
  [[nodiscard]] WL_DEVICE u32 dropped_in(u32 piece) const {
    return lesser(dropped_above(Format::kTailBits - 16 * (piece + 1)), 16U);
  }
  /// Whether the fast loop can take these rows. It handles no short rows, marks or dropped head
  /// bits.
  [[nodiscard]] WL_DEVICE bool is_plain(const TileRows& part) const {
    return part.is_whole() && part.tile.rows % kWholeBatch<kNumber> == 0 && !is_sparse() &&
           dropped_in_head() == 0;
  }

 private:
  [[nodiscard]] WL_DEVICE u32 dropped_above(u32 bits) const {
    return greater<u32>(head.dropped, bits) - bits;
  }
};

/// Statistics of at most 255 rows of one column. Magnitudes are logarithmic, in eighths of an
/// octave. A number is called live unless that magnitude is zero.
struct ColumnSample {
  /// Four 8-bit counts, from the lowest byte up: live, live and negative, all, and negative.
  Lanes counts;
  Lanes sum;
  Lanes squares;

  template <Number kNumber>
  WL_DEVICE void add(const Mask& present, const Lanes& leading) {
    const Lanes eighths = opaque(leading + leading) >> (FloatFormat<kNumber>::kFineBits + 15);
    const Lanes tally = opaque(leading >> 31) * 0x100U + 1U;
    counts = counts + tally * (opaque(least(eighths, 1U)) + select(present, 0x10000U, 0U));
    sum = sum + eighths;
    squares = squares + eighths * eighths;
  }

  [[nodiscard]] WL_DEVICE Lanes live() const { return counts & 0xFFU; }
  [[nodiscard]] WL_DEVICE Lanes zeros() const { return ((counts >> 16) - counts) & 0xFFU; }
  [[nodiscard]] WL_DEVICE Mask has_negative_zeros() const {
    return (counts >> 24) != ((counts >> 8) & 0xFFU);
  }

  /// Classifies the column by its mix of signs and its spread, and returns its shape.
  /// tools/train_tables.py must classify in the same way.
  template <Number kNumber>
  [[nodiscard]] WL_DEVICE Lanes choose_shape() const {
    constexpr u32 kOctavesBelow = 9;
    const Lanes count = greatest(live(), 1U);
    const Lanes negative = (counts >> 8) & 0xFFU;
    const Mask flip = count < negative + negative;
    const Lanes minority = select(flip, count - negative, negative) * 100U;
    const Lanes spread = count * squares - sum * sum;  // The variance times 64 count^2.
    const Lanes unit = count * count;
    Lanes kind = select((minority < count) & (spread >= unit * 102U), 7U, 4U);
    kind = select(spread < unit * 51U, select(spread < unit * 13U, 6U, 5U), kind);
    kind = select(minority >= count * 15U, select(minority >= count * 28U, 2U, 3U), kind);
    kind = select(minority >= count * 39U, select(spread < unit * 198U, 0U, 1U), kind);
    const Lanes half_octaves = divide(sum, count << 2);
    const Lanes window =
        (((half_octaves >> 1) - kOctavesBelow) << (FloatFormat<kNumber>::kFineBits + 1)) +
        select(flip, 0x8000U, 0U);
    return (window & 0xFFFFU) | (kind << 1) | (half_octaves & 1U);
  }
};

/// The statistics from which an encoder chooses a tile's model. Those of the tile's parts can be
/// gathered separately and merged.
template <Number kNumber>
struct TileStats {
  using Format = FloatFormat<kNumber>;
  using Row = FloatRow<kNumber>;

  ColumnSample columns[2];
  u64 ones;   ///< The OR of all the numbers seen.
  u64 zeros;  ///< The OR of their complements.

  /// Adds this part's rows to a sample of about 128 rows of the whole tile.
  WL_DEVICE void sample(const TileRows& part, u32 tile_rows) {
    const u32 density = tile_rows <= 128 ? kPeriod : tile_rows <= 320 ? kPeriod / 2 : kPeriod / 4;
    if (part.is_whole() && part.tile.rows % kPeriod == 0) {
      add<true, true>(part, density);
    } else {
      add<true, false>(part, density);
    }
  }

  /// Whether the sample suggests a constant tile, or low bits that can be dropped. Every part must
  /// then go through scan_all(), because a sample cannot prove either.
  [[nodiscard]] WL_DEVICE bool needs_full_scan() const { return is_constant() || (ones & 1) == 0; }
  WL_DEVICE void scan_all(const TileRows& part) {
    if (part.is_whole() && part.tile.rows % kPeriod == 0) {
      add<false, true>(part, kPeriod);
    } else {
      add<false, false>(part, kPeriod);
    }
  }
  [[nodiscard]] WL_DEVICE bool is_constant() const { return (ones & zeros) == 0; }

  [[nodiscard]] WL_DEVICE FloatModel<kNumber> choose_model() const {
    FloatHead head{FloatMode::kDense, 0, 0, 0, 0};
    while (head.dropped < Format::kMostDropped && (ones >> head.dropped & 1) == 0) ++head.dropped;
    const u32 dead = sum_across(columns[0].zeros() + columns[1].zeros());
    if (64 * dead > sum_across(columns[0].live() + columns[1].live())) {
      head.mode = FloatMode::kSparse;
      head.zero_bits =
          any(columns[0].has_negative_zeros() | columns[1].has_negative_zeros()) ? 1 : 0;
    }
    return {head, columns[0].template choose_shape<kNumber>() |
                      (columns[1].template choose_shape<kNumber>() << 16)};
  }

 private:
  static constexpr u32 kPeriod = 16;

  // Visits `density` rows of every kPeriod, with a stride of five so that the sample does not alias
  // with a short period in the data.
  template <bool kCounts, bool kWhole>
  WL_DEVICE void add(const TileRows& part, u32 density) {
    constexpr u32 kWords = Format::kBytes / 2;
    constexpr u32 kBatch = kWhole ? 4 : 1;
    Lanes set[2] = {0U, 0U};
    Lanes clear[2] = {0U, 0U};
    for (u32 pass = 0; pass < density; pass += kBatch) {
      for (u32 first = 0; first < part.tile.rows; first += kPeriod) {
        WL_UNROLL
        for (u32 k = 0; k < kBatch; ++k) {
          u32 width = 0;
          const Row row = read_row<kNumber, kWhole>(part, first + 5 * (pass + k) % kPeriod, width);
          Mask present[2];
          WL_UNROLL
          for (u32 side = 0; side < 2; ++side) {
            present[side] = kWhole ? all_lanes() : Row::present(side, width);
            if (kCounts) columns[side].template add<kNumber>(present[side], row.leading(side));
          }
          WL_UNROLL
          for (u32 i = 0; i < kWords; ++i) {
            const Lanes held = Format::kPaired ? select(present[0], 0xFFFFU, 0U) |
                                                     select(present[1], 0xFFFF0000U, 0U)
                                               : select(present[i % 2], ~0U, 0U);
            set[i / 2] = set[i / 2] | row.words[i];
            clear[i / 2] = clear[i / 2] | ((row.words[i] & held) ^ held);
          }
        }
      }
    }
    ones |= across(set);
    zeros |= across(clear);
  }

  WL_DEVICE static u64 across(const Lanes (&words)[2]) {
    const u32 bits = or_across(words[0]);
    if (Format::kDouble) return u64{bits} << 32 | or_across(words[1]);
    return Format::kPaired ? (bits | bits >> 16) & 0xFFFFU : bits;
  }
};

}  // namespace widelane::WL_LEVEL
