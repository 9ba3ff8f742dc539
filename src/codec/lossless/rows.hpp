// How a tile's rows map to lanes. Each lane holds two columns, which are called its sides. With
// 16-bit floats lane j has columns 2j and 2j + 1, so that one 32-bit access moves both. Otherwise
// it has j and j + 32.
#pragma once

#include "codec/entropy/lanes.hpp"
#include "core/dtype.hpp"
#include "format/tiling.hpp"

namespace widelane::WL_LEVEL {

/// The number of lanes that have a column on this side, in a row of `columns`.
template <bool kPaired>
WL_DEVICE u32 lanes_on(u32 side, u32 columns) {
  if (kPaired) return (columns + 1 - side) / 2;
  return side == 0 ? lesser(columns, +kLanes) : greater(columns, +kLanes) - kLanes;
}

/// A run of `count` numbers, `stride` bytes apart, one for each of the first lanes.
struct Run {
  std::byte* bytes;
  u32 count;
  u32 stride;
};

/// A row as two runs, of columns 0 to 31 and 32 to 63.
struct TileRow {
  static constexpr u32 kRuns = 2;

  std::byte* bytes;
  u32 columns;
  u32 stride;

  [[nodiscard]] WL_DEVICE Run run(u32 side) const {
    return {bytes + side * kLanes * stride, lanes_on<false>(side, columns), stride};
  }
};

struct TileRows {
  std::byte* numbers;
  Tile tile;
  u32 number_bytes;

  [[nodiscard]] WL_DEVICE u64 pitch() const { return tile.stride * number_bytes; }
  [[nodiscard]] WL_DEVICE std::byte* row(u32 index) const { return numbers + index * pitch(); }
  [[nodiscard]] WL_DEVICE u32 count() const { return tile.numbers(); }
  [[nodiscard]] WL_DEVICE u32 stored_bytes() const { return pad16(count() * number_bytes); }
  [[nodiscard]] WL_DEVICE bool is_aligned() const { return can_access(numbers, pitch(), 4); }
  /// Whether every row has all 64 columns, and can be moved 32 bits at a time.
  [[nodiscard]] WL_DEVICE bool is_whole() const {
    return tile.last_columns == kTileColumns && is_aligned();
  }

  /// At most `count` rows from `first`, as a tile of their own.
  [[nodiscard]] WL_DEVICE TileRows part(u32 first, u32 count) const {
    TileRows part = *this;
    part.numbers = row(first);
    part.tile.rows = lesser(greater(tile.rows, first) - first, count);
    if (first + count < tile.rows) part.tile.last_columns = tile.columns;
    return part;
  }

  template <class Use>
  WL_DEVICE void each_row(Use use) const {
    for (u32 i = 0; i < tile.rows; ++i) use(TileRow{row(i), tile.columns_in(i), number_bytes});
  }
  /// Calls `use` on each row from the last to the first, and stops when it returns false.
  template <class Use>
  WL_DEVICE void each_row_backwards(Use use) const {
    for (u32 i = tile.rows; i-- > 0;) {
      if (!use(TileRow{row(i), tile.columns_in(i), number_bytes})) return;
    }
  }
};

}  // namespace widelane::WL_LEVEL
