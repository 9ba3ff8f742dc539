// Converts a clip of tiles to its picture and back. Each column's mean is subtracted, and each row
// becomes 64 adjacent samples. The rows fill 64-sample strips of the picture from top to bottom, so
// neighbouring tokens stay neighbours.
#pragma once

#include "codec/video/planes.hpp"

namespace widelane::video {

struct TileWork {
  Clip clip;
  Numbers tensor;
  std::byte* table;

  [[nodiscard]] WL_INLINE Numbers means(u32 tile) const {
    return {table + tile * Clip::tile_table_bytes(tensor.bytes()), tensor.dtype};
  }
  [[nodiscard]] WL_INLINE Numbers steps(u32 tile) const {
    return {means(tile).at(kClipRow), DType::kBFloat16};
  }
};

/// The position in the picture of sample `i`, which is column i % 64 of the clip's row i / 64.
struct TileSample {
  u32 row, column, plane, y, x;

  WL_INLINE TileSample(const PictureFormat& format, u32 i)
      : row(i / kClipRow), column(i % kClipRow) {
    const u32 strips = format.width / kClipRow;
    const u32 strip = row / format.height;
    plane = strip / strips;
    y = row % format.height;
    x = strip % strips * kClipRow + column;
  }
};

/// The working memory for measuring one tile, which is shared memory on a GPU.
struct TileSmem {
  u32 sizes[kMaxTileRows];  ///< The bits of each row's largest magnitude.
  bool is_exact[kMaxTileRows];
  double spreads[kClipRow];
  double reaches[kClipRow];  ///< The largest distance of a value from the mean.
};

/// Writes each tile's table, and marks its exact rows. Sums are in double, so no input can overflow
/// them.
struct MeasureTiles {
  /// Samples are scaled to this root mean square, so that a QP gives about the same bit rate for
  /// any tensor.
  static constexpr double kSampleSpread = 48;

  TileWork work;
  u32* marks;
  /// If positive, every column uses this step unless its range needs a larger one, and the first
  /// rows are not treated as attention sinks.
  float even_step;

  /// each(count, step) runs step(0) to step(count - 1), and waits for them all.
  template <class Each>
  WL_INLINE void operator()(u32 number, TileSmem& smem, Each each) const {
    const Tile tile = work.clip.tiling.tile(work.clip.first_tile + number);
    each(tile.rows, [&](u32 row) { measure_row(tile, row, smem); });
    each(1, [&](u32) { choose_exact_rows(tile, number, smem); });
    each(kClipRow, [&](u32 column) { measure_column(tile, number, column, smem); });
    each(kClipRow, [&](u32 column) { choose_step(tile, number, column, smem); });
  }

 private:
  WL_INLINE void measure_row(const Tile& tile, u32 row, TileSmem& smem) const {
    u32 size = 0;
    for (u32 column = 0; column < tile.columns_in(row); ++column) {
      size = greater(size,
                     fixed::magnitude_of(work.tensor.get(tile.first + row * tile.stride + column)));
    }
    smem.sizes[row] = size;
  }

  // The size above which a row is an outlier: eight times the geometric mean of the rows' sizes. It
  // is doubled until only about one row in 32 exceeds it.
  WL_INLINE static u32 outlier_limit(const Tile& tile, const TileSmem& smem) {
    constexpr u32 kOctave = 1 << 23;
    u64 logs = 0;
    u32 sized = 0;
    for (u32 row = 0; row < tile.rows; ++row) {
      if (smem.sizes[row] == 0 || smem.sizes[row] >= fixed::kInfinity) continue;
      logs += smem.sizes[row];
      ++sized;
    }
    for (u32 limit = logs / greater(sized, 1U) + 3 * kOctave; limit < fixed::kInfinity;
         limit += kOctave) {
      u32 above = 0;
      for (u32 row = 0; row < tile.rows; ++row) {
        above += smem.sizes[row] > limit && smem.sizes[row] < fixed::kInfinity ? 1 : 0;
      }
      if (above <= 2 + tile.rows / 32) return limit;
    }
    return fixed::kInfinity - 1;
  }

  // Attention sinks are stored exactly: they are a sequence's first four rows in a KV cache, and
  // huge rows anywhere in hidden states. So is a clip of at most four rows, which is smaller than
  // the headers of an HEVC stream.
  WL_INLINE void choose_exact_rows(const Tile& tile, u32 number, TileSmem& smem) const {
    const Tiling& tiling = work.clip.tiling;
    const bool has_sinks = even_step == 0 && tiling.by_channel && tile.leads;
    const u32 first_coded = has_sinks || work.clip.rows() <= 4 ? 4 : 0;
    const u32 limit = outlier_limit(tile, smem);
    for (u32 row = 0; row < tile.rows; ++row) {
      smem.is_exact[row] = row < first_coded || smem.sizes[row] > limit;
      if (smem.is_exact[row]) mark(marks, number * tiling.band_rows + row);
    }
  }

  WL_INLINE void measure_column(const Tile& tile, u32 number, u32 column, TileSmem& smem) const {
    const auto each_value = [&](auto use) {
      for (u32 row = 0; row < tile.rows; ++row) {
        if (smem.is_exact[row] || column >= tile.columns_in(row)) continue;
        use(static_cast<double>(work.tensor.get(tile.first + row * tile.stride + column)));
      }
    };
    double sum = 0;
    u32 count = 0;
    each_value([&](double value) {
      sum += value;
      ++count;
    });
    count = greater(count, 1U);
    work.means(number).put(column, static_cast<float>(sum / count));
    const double mean = work.means(number).get(column);
    double squares = 0;
    double reach = 0;
    each_value([&](double value) {
      squares += (value - mean) * (value - mean);
      reach = greater(reach, fabs(value - mean));
    });
    smem.spreads[column] = sqrt(squares / count);
    smem.reaches[column] = reach;
  }

  // The whole picture has one QP, so a column's error is proportional to its step. A step
  // proportional to the column's spread would put most of the error on the largest values, which
  // matter most. So the step follows the square root of the spread.
  WL_INLINE void choose_step(const Tile& tile, u32 number, u32 column, const TileSmem& smem) const {
    double typical = 0;
    for (const double spread : smem.spreads) typical += spread / greater(tile.columns, 1U);
    const double wanted =
        even_step > 0 ? even_step : sqrt(typical * smem.spreads[column]) / kSampleSpread;
    const double step = greater(wanted, smem.reaches[column] / (work.clip.format.middle() - 1));
    const u32 bits = bits_as<u32>(static_cast<float>(step));
    const u32 rounded_up = smem.reaches[column] == 0 ? 0 : (bits >> 16) + 1;
    store(work.steps(number).at(column), static_cast<u16>(rounded_up));
  }
};

/// Runs for every sample of the picture, and draws it. Samples that have no number, or belong to an
/// exact row, are mid-grey.
struct PaintTiles {
  TileWork work;
  const u32* marks;
  Planes planes;

  WL_INLINE void operator()(u32 i) const {
    const TileSample at(planes.format, i);
    planes.put(at.plane, at.y, at.x,
               planes.nearest_sample(static_cast<float>(planes.format.middle() + steps_of(at))));
  }

 private:
  [[nodiscard]] WL_INLINE double steps_of(const TileSample& at) const {
    if (at.row >= work.clip.rows() || (marks[at.row / 32] >> at.row % 32 & 1) != 0) return 0;
    const ClipRow row = work.clip.row(at.row);
    const u32 tile = at.row / work.clip.tiling.band_rows;
    const double step = work.steps(tile).get(at.column);
    if (at.column >= row.count || step == 0) return 0;
    const double value = work.tensor.get(row.first + at.column);
    return (value - work.means(tile).get(at.column)) / step;
  }
};

/// Runs for every eight columns of every row, and restores them. Taking eight at once amortises the
/// cost of locating the row.
struct ReadTiles {
  static constexpr u32 kRun = 8;

  TileWork work;
  Planes planes;

  WL_INLINE void operator()(u32 i) const {
    const TileSample at(planes.format, i * kRun);
    const ClipRow row = work.clip.row(at.row);
    const u32 tile = at.row / work.clip.tiling.band_rows;
    for (u32 k = 0, column = at.column; k < kRun && column < row.count; ++k, ++column) {
      const int steps = planes.get(at.plane, at.y, at.x + k) - planes.format.middle();
      work.tensor.put(row.first + column,
                      value_at(work.means(tile).get(column), work.steps(tile).get(column), steps));
    }
  }
};

}  // namespace widelane::video
