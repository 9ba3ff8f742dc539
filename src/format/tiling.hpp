// How a tensor is cut into tiles of 64 columns, one for each chunk of a frame.
//
// The numbers, with the channel axis last, form groups (such as heads). A group is a row-major
// matrix whose last row may be short, and in which each column holds one channel. It is cut into
// bands of rows and strips of columns.
#pragma once

#include "core/portable.hpp"

namespace widelane {

inline constexpr u32 kTileColumns = 64;
inline constexpr u32 kMaxTileRows = 512;
/// The largest tile of lossless floats. Wider floats get fewer rows, so that a tile fits in a GPU's
/// shared memory.
inline constexpr u32 kMostFloatTileBytes = 64 << 10;
/// In a tensor of up to this many numbers, 16-bit floats get shorter tiles too. That spreads the
/// work over more SMs, and an SM codes the four parts of such a tile as fast as it would one.
inline constexpr u64 kSmallFloatTensor = 1 << 20;
inline constexpr u32 kSmallFloatTileRows = 256;

struct Tile {
  u64 first;   ///< The index of its first number.
  u64 stride;  ///< The distance from one row to the next, in numbers.
  u32 rows;
  u32 columns;
  u32 last_columns;  ///< The columns in its last row, which may be short.
  bool leads;        ///< Whether it starts at the first row of its group.

  [[nodiscard]] WL_INLINE u32 columns_in(u32 row) const {
    return row + 1 == rows ? last_columns : columns;
  }
  [[nodiscard]] WL_INLINE u32 numbers() const {
    return rows == 0 ? 0 : (rows - 1) * columns + last_columns;
  }
};

struct Tiling {
  u64 groups;
  u64 group_numbers;
  u64 width;
  u32 band_rows;
  u32 bands;
  u32 strips;
  /// Whether each column holds one channel. If there are too few rows for that, the tensor is
  /// flattened, and a row is any 64 consecutive numbers.
  bool by_channel;

  [[nodiscard]] WL_INLINE u32 tiles() const { return static_cast<u32>(groups) * bands * strips; }

  [[nodiscard]] WL_INLINE Tile tile(u32 index) const {
    const u32 strip = index % strips;
    const u32 band = index / strips % bands;
    const u64 left = u64{strip} * kTileColumns;
    const u64 start = u64{band} * band_rows * width + left;
    Tile tile{index / strips / bands * group_numbers + start, width, 0, 0, 0, band == 0};
    if (start >= group_numbers) return tile;
    const u64 rest = group_numbers - start;
    tile.rows = band + 1 < bands ? band_rows : static_cast<u32>(ceil_div(rest, width));
    tile.columns = static_cast<u32>(lesser<u64>(kTileColumns, width - left));
    tile.last_columns = static_cast<u32>(lesser<u64>(tile.columns, rest - (tile.rows - 1) * width));
    return tile;
  }
};

/// The tilings of `groups` matrices of `rows` by `channels` numbers.
Tiling lossless_tiling(u64 groups, u64 rows, u64 channels, u32 most_rows);
Tiling fixed_tiling(u64 groups, u64 rows, u64 channels);
/// Tiles of 8-bit floats ignore the channels. Each is a contiguous run of up to 1,024 rows.
Tiling float8_tiling(u64 numbers);

}  // namespace widelane
