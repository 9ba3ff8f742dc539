// How a tensor is cut for prediction: into panels, a few of which make the tile of one chunk.
//
// A panel is a stack of rows. A row has up to four runs, and a run up to 32 numbers that are
// neighbours along one axis. The runs of a row either continue one another, or lie in parallel in
// neighbouring planes: the colours of a picture, or the slices of a volume.
#pragma once

#include "core/portable.hpp"
#include "widelane/tensor.hpp"

namespace widelane {

inline constexpr u32 kRunNumbers = 32;
inline constexpr u32 kRowRuns = 4;
inline constexpr u32 kMaxTileNumbers = 32768;

struct Panel {
  u64 first;  ///< The index of its first number.
  u32 rows;
  u32 planes;
  u32 columns;
  u32 last_columns;  ///< The columns in its last row, which may be short.

  [[nodiscard]] WL_INLINE u32 columns_in(u32 row) const {
    return row + 1 == rows ? last_columns : columns;
  }
  [[nodiscard]] WL_INLINE u32 numbers() const {
    return ((rows - 1) * columns + last_columns) * planes;
  }
};

/// How a whole tensor is cut into panels. Strides are in numbers, not bytes.
struct Paneling {
  u64 planes;
  u64 plane_stride;
  u64 rows;
  u64 row_stride;
  u64 length;  ///< The numbers in a row of the tensor, or in a whole series.
  /// The number of panels. They are ordered by band, then by group of planes, then by strip.
  u32 panels;
  u32 groups;
  u32 strips;
  u32 column_stride;
  u32 columns;  ///< A full panel has `columns` columns, `depth` planes and `band_rows` rows.
  u32 depth;
  u32 band_rows;
  u32 tile_panels;
  bool is_series;  ///< Whether each row continues the one before it.

  /// `shape` has the channel axis last.
  static Paneling of(const Shape& shape);

  /// Whether the runs of a row continue one another.
  [[nodiscard]] WL_INLINE bool is_flat() const { return planes == 1; }
  [[nodiscard]] WL_INLINE u32 tiles() const { return greater(ceil_div(panels, tile_panels), 1U); }
  [[nodiscard]] WL_INLINE u32 most_tile_numbers() const {
    return tile_panels * band_rows * depth * columns;
  }
  [[nodiscard]] WL_INLINE u32 panels_in(u32 tile) const {
    return lesser(tile_panels, panels - tile * tile_panels);
  }

  [[nodiscard]] WL_INLINE Panel panel(u32 tile, u32 i) const {
    const u32 index = tile * tile_panels + i;
    const u64 left = u64{index % strips} * columns;
    const u64 front = u64{index / strips % groups} * depth;
    const u64 top = u64{index / strips / groups} * band_rows;
    Panel panel{front * plane_stride + top * row_stride + left * column_stride,
                static_cast<u32>(lesser<u64>(band_rows, rows - top)),
                static_cast<u32>(lesser<u64>(depth, planes - front)),
                static_cast<u32>(lesser<u64>(columns, length - left)), 0};
    const u64 before = is_series ? (top + panel.rows - 1) * columns : left;
    panel.last_columns = static_cast<u32>(lesser<u64>(columns, length - before));
    return panel;
  }

  /// The index in the tensor of a panel's number `n`, for `n` below Panel::numbers().
  [[nodiscard]] WL_INLINE u64 index_of(const Panel& panel, u32 n) const {
    const u32 place = n / panel.planes;
    return panel.first + n % panel.planes * plane_stride + place / panel.columns * row_stride +
           place % panel.columns * column_stride;
  }
};

}  // namespace widelane
