// A row of floats as lanes, and a tile's rows as parts.
#pragma once

#include "codec/lossless/float_format.hpp"
#include "codec/lossless/rows.hpp"

namespace widelane::WL_LEVEL {

using lossless::FloatFormat;

template <Number kNumber>
struct FloatRow {
  using Format = FloatFormat<kNumber>;

  /// As they lie in memory: a pair, or each side's leading word and then each side's trailing one.
  Lanes words[Format::kBytes / 2];

  /// The head is its top half. Of a 16-bit float, the other half means nothing.
  [[nodiscard]] WL_DEVICE Lanes leading(u32 side) const {
    if constexpr (Format::kPaired) return side == 0 ? words[0] << 16 : words[0];
    return words[side];
  }
  [[nodiscard]] WL_DEVICE Lanes trailing(u32 side) const {
    if constexpr (Format::kDouble) return words[2 + side];
    return 0U;
  }
  [[nodiscard]] WL_DEVICE Lanes piece(u32 side, u32 index) const {
    return index == 1 ? trailing(side) >> 16
                      : (index == 0 ? leading(side) : trailing(side)) & 0xFFFFU;
  }
  /// With `either_sign`, -0 counts too.
  [[nodiscard]] WL_DEVICE Mask is_zero(u32 side, bool either_sign) const {
    const u32 bits = (Format::kPaired ? 0xFFFF0000U : ~0U) & (either_sign ? 0x7FFFFFFFU : ~0U);
    return ((leading(side) & bits) | trailing(side)) == 0U;
  }

  /// Only the top half of a head counts. A piece has nothing but its low half.
  WL_DEVICE static FloatRow of(const Lanes (&heads)[2], const Lanes (&pieces)[2][3]) {
    if constexpr (Format::kPaired) {
      return {{top_halves(heads[0], heads[1])}};
    } else {
      FloatRow row;
      WL_UNROLL
      for (u32 side = 0; side < 2; ++side) {
        row.words[side] = (heads[side] & 0xFFFF0000U) | pieces[side][0];
        if constexpr (Format::kDouble)
          row.words[2 + side] = (pieces[side][1] << 16) | pieces[side][2];
      }
      return row;
    }
  }

  /// Missing columns read as zero. With `whole`, there are none and the row is aligned.
  WL_DEVICE static FloatRow read(const std::byte* at, u32 columns, bool whole) {
    FloatRow row;
    if constexpr (Format::kPaired) {
      row.words[0] = whole ? load_lanes<u32>(at)
                           : load_lanes<u16>(at, lanes_on<true>(0, columns), 4) |
                                 (load_lanes<u16>(at + 2, lanes_on<true>(1, columns), 4) << 16);
    } else {
      WL_UNROLL
      for (u32 i = 0; i < Format::kBytes / 2; ++i) {
        const u32 count = whole ? kLanes : lanes_on<false>(i % 2, columns);
        row.words[i] = load_lanes<u32>(at + offset_of(i), count, Format::kBytes);
      }
    }
    return row;
  }

  WL_DEVICE void write(std::byte* at, u32 columns, bool whole) const {
    if constexpr (Format::kPaired) {
      if (whole) return store_lanes<u32>(at, words[0]);
      store_lanes<u16>(at, words[0], lanes_on<true>(0, columns), 4);
      store_lanes<u16>(at + 2, words[0] >> 16, lanes_on<true>(1, columns), 4);
    } else {
      WL_UNROLL
      for (u32 i = 0; i < Format::kBytes / 2; ++i) {
        const u32 count = whole ? kLanes : lanes_on<false>(i % 2, columns);
        store_lanes<u32>(at + offset_of(i), words[i], count, Format::kBytes);
      }
    }
  }

  /// The lanes that have a number on this side of a row.
  WL_DEVICE static Mask present(u32 side, u32 columns) {
    return lane_index() < lanes_on<Format::kPaired>(side, columns);
  }

 private:
  WL_DEVICE static u32 offset_of(u32 i) {
    return i % 2 * kLanes * Format::kBytes + (Format::kDouble && i < 2 ? 4 : 0);
  }
};

template <Number kNumber>
WL_DEVICE u32 parts_in(const TileRows& rows) {
  return ceil_div(rows.tile.rows, +FloatFormat<kNumber>::kPartRows);
}

template <Number kNumber>
WL_DEVICE TileRows part_of(const TileRows& rows, u32 part) {
  return rows.part(part * FloatFormat<kNumber>::kPartRows, FloatFormat<kNumber>::kPartRows);
}

/// The length at which each lane's string is raw.
template <Number kNumber>
WL_DEVICE Lanes raw_bits(const TileRows& part, u32 dropped) {
  Lanes numbers = 0U;
  WL_UNROLL
  for (u32 side = 0; side < 2; ++side) {
    numbers = numbers +
              select(FloatRow<kNumber>::present(side, part.tile.columns), part.tile.rows - 1, 0U) +
              select(FloatRow<kNumber>::present(side, part.tile.last_columns), 1U, 0U);
  }
  return numbers * (8 * FloatFormat<kNumber>::kBytes - dropped);
}

/// The rows that a loop takes at once where it has nothing to check.
template <Number kNumber>
inline constexpr u32 kWholeBatch = FloatFormat<kNumber>::kPaired ? 8 : 4;

/// A row of a part. One past its end has no columns. kWhole promises that it has them all.
template <Number kNumber, bool kWhole>
WL_DEVICE FloatRow<kNumber> read_row(const TileRows& part, u32 row, u32& columns) {
  columns = kWhole ? kTileColumns : row < part.tile.rows ? part.tile.columns_in(row) : 0;
  prefetch(part.row(row + FloatFormat<kNumber>::kPartRows), sizeof(FloatRow<kNumber>));
  return FloatRow<kNumber>::read(part.row(row), columns,
                                 kWhole || (part.is_aligned() && columns == kTileColumns));
}

}  // namespace widelane::WL_LEVEL
