// Loading and storing a row of floats as lanes, and cutting a tile's rows into parts.
#pragma once

#include "codec/lossless/float_format.hpp"
#include "codec/lossless/rows.hpp"

namespace widelane::WL_LEVEL {

using lossless::FloatFormat;

template <Number kNumber>
struct FloatRow {
  using Format = FloatFormat<kNumber>;

  /// For 16-bit floats, one word with both sides. Otherwise each side's high word, followed for
  /// doubles by each side's low word.
  Lanes words[Format::kBytes / 2];

  /// The word whose top half is the number's head. For a 16-bit float the bottom half is arbitrary.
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
  /// Whether the number is +0, or with `either_sign` also -0.
  [[nodiscard]] WL_DEVICE Mask is_zero(u32 side, bool either_sign) const {
    const u32 bits = (Format::kPaired ? 0xFFFF0000U : ~0U) & (either_sign ? 0x7FFFFFFFU : ~0U);
    return ((leading(side) & bits) | trailing(side)) == 0U;
  }

  /// Assembles a row. A head is in the top half of its word, whose bottom half is ignored. A piece
  /// of the tail is in the bottom half, and its top half must be zero.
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

  /// Missing columns read as zero. `whole` promises that all 64 are there and that the row is
  /// aligned.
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

/// The length of each lane's numbers when uncoded. A bitstream of exactly this length is raw.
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

/// The rows in one iteration of the fast loop, which has no bounds checks.
template <Number kNumber>
inline constexpr u32 kWholeBatch = FloatFormat<kNumber>::kPaired ? 8 : 4;

/// Reads a row of a part, and sets `columns`, which is 0 past the part's end. kWhole promises that
/// the row exists and has all 64 columns.
template <Number kNumber, bool kWhole>
WL_DEVICE FloatRow<kNumber> read_row(const TileRows& part, u32 row, u32& columns) {
  columns = kWhole ? kTileColumns : row < part.tile.rows ? part.tile.columns_in(row) : 0;
  prefetch(part.row(row + FloatFormat<kNumber>::kPartRows), sizeof(FloatRow<kNumber>));
  return FloatRow<kNumber>::read(part.row(row), columns,
                                 kWhole || (part.is_aligned() && columns == kTileColumns));
}

}  // namespace widelane::WL_LEVEL
