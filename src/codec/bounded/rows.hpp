// The rows of a tile of panels, as runs of lanes.
#pragma once

#include "codec/bounded/levels.hpp"
#include "codec/lossless/chunk.hpp"
#include "codec/lossless/rows.hpp"
#include "format/layout.hpp"

namespace widelane::WL_LEVEL {

static_assert(kRunNumbers == kLanes);

/// A value for each number of a row.
struct RowLanes {
  Lanes runs[kRowRuns];
};

WL_DEVICE RowLanes row_of(u32 value) { return {{value, value, value, value}}; }

/// Which lanes of a row's runs hold numbers.
struct RowShape {
  bool is_flat;
  u32 runs;
  u32 columns;

  [[nodiscard]] WL_DEVICE u32 count(u32 k) const {
    if (k >= runs) return 0;
    return is_flat ? lesser(columns - lesser(columns, k * kLanes), +kLanes) : columns;
  }
  /// The lanes of run `k` that hold a number. `k` must be below `runs`.
  [[nodiscard]] WL_DEVICE Mask present(u32 k) const {
    return lane_index() + (is_flat ? k * kLanes : 0) < columns;
  }
};

/// On a GPU, if the shape is a common one, calls use(shape) with compile-time constants in its
/// fields, so that the loops in `use` are specialised. Returns whether it did.
template <class Use>
WL_DEVICE bool with_common_shape(const RowShape& shape, Use use) {
  if constexpr (!kSpecialises) {
    return false;
  } else {
    if (shape.is_flat && shape.columns > 3 * kLanes) {
      use(RowShape{true, 4, shape.columns});
    } else if (!shape.is_flat && shape.runs == 4) {
      use(RowShape{false, 4, shape.columns});
    } else if (!shape.is_flat && shape.runs == 3) {
      use(RowShape{false, 3, shape.columns});
    } else {
      return false;
    }
    return true;
  }
}

/// The address and strides of a row's numbers, from which the rows below it can be found too.
struct PanelRow {
  static constexpr u32 kRuns = kRowRuns;

  std::byte* bytes;
  u64 pitch;
  u64 run_stride;
  u32 stride;
  RowShape shape;
  bool of_picture;  ///< See PanelRows.

  [[nodiscard]] WL_DEVICE Run run(u32 k) const {
    return {bytes + k * run_stride, shape.count(k), stride};
  }
  WL_DEVICE void prefetch_above() const {
    for (u32 k = 0; k < shape.runs; ++k)
      prefetch_rows(run(k).bytes - kPrefetchedRows * pitch, pitch, kLanes * stride);
  }
  [[nodiscard]] WL_DEVICE PanelRow below(u32 rows, u32 columns) const {
    return {bytes + rows * pitch,
            pitch,
            run_stride,
            stride,
            {shape.is_flat, shape.runs, columns},
            of_picture};
  }
};

class PanelRows {
 public:
  /// Pass a constant true as `of_picture` only if layout.is_picture(). It lets the compiler drop
  /// the code for all other tiles.
  WL_DEVICE PanelRows(const Layout& layout, std::byte* tensor, u32 tile, bool of_picture = false)
      : number_bytes(of_picture ? 1 : layout.number_bytes),
        of_picture_(of_picture),
        encoding_{of_picture ? u8{0} : layout.encoding.fraction_bits, layout.encoding.is_signed},
        cut_(layout.paneling),
        tensor_(tensor),
        tile_(tile) {
    for (u32 i = 0; i < panels(); ++i) {
      const Panel one = panel(i);
      rows_ += one.rows;
      numbers_ += one.numbers();
    }
  }

  [[nodiscard]] WL_DEVICE bool is_flat() const { return cut_.is_flat(); }
  [[nodiscard]] WL_DEVICE bool is_series() const { return !of_picture_ && cut_.is_series; }
  [[nodiscard]] WL_DEVICE NumberType type() const { return {number_bytes, encoding_}; }
  [[nodiscard]] WL_DEVICE u32 panels() const { return cut_.panels_in(tile_); }
  [[nodiscard]] WL_DEVICE Panel panel(u32 i) const { return cut_.panel(tile_, i); }
  [[nodiscard]] WL_DEVICE u32 rows() const { return rows_; }
  [[nodiscard]] WL_DEVICE u32 count() const { return numbers_; }
  [[nodiscard]] WL_DEVICE u32 stored_bytes() const { return pad16(numbers_ * number_bytes); }

  [[nodiscard]] WL_DEVICE PanelRow top(const Panel& panel) const {
    return {tensor_ + panel.first * number_bytes,
            cut_.row_stride * number_bytes,
            (is_flat() ? kLanes : cut_.plane_stride) * number_bytes,
            cut_.column_stride * number_bytes,
            {is_flat(), is_flat() ? ceil_div(panel.columns, +kLanes) : panel.planes, panel.columns},
            of_picture_};
  }

  /// Calls use(row, its index in its panel) on one row in `every`.
  template <class Use>
  WL_DEVICE void each_sample(u32 every, Use use) const {
    u32 index = every / 2;
    for (u32 i = 0; i < panels(); ++i) {
      const Panel one = panel(i);
      const PanelRow first = top(one);
      for (; index < one.rows; index += every)
        use(first.below(index, one.columns_in(index)), index);
      index -= one.rows;
    }
  }

  template <class Use>
  WL_DEVICE void each_row(Use use) const {
    each_sample(1, [&](const PanelRow& row, u32 /*index*/) WL_LAMBDA { use(row); });
  }

  /// Calls use(first row, count, its index in its panel) on up to `most` rows of one shape at a
  /// time.
  template <class Use>
  WL_DEVICE void each_batch(u32 most, Use use) const {
    for (u32 i = 0; i < panels(); ++i) {
      const Panel one = panel(i);
      const PanelRow first = top(one);
      const u32 whole = one.rows - (one.last_columns == one.columns ? 0 : 1);
      for (u32 index = 0, count = 0; index < one.rows; index += count) {
        count = index < whole ? lesser(whole - index, most) : 1;
        use(first.below(index, one.columns_in(index)), count, index);
      }
    }
  }

  /// Calls `use` on each row from the last to the first, and stops when it returns false.
  template <class Use>
  WL_DEVICE void each_row_backwards(Use use) const {
    for (u32 i = panels(); i-- > 0;) {
      const Panel one = panel(i);
      const PanelRow first = top(one);
      for (u32 index = one.rows; index-- > 0;) {
        if (!use(first.below(index, one.columns_in(index)))) return;
      }
    }
  }

  u32 number_bytes;

 private:
  bool of_picture_;
  Encoding encoding_;
  const Paneling& cut_;
  std::byte* tensor_;
  u32 tile_;
  u32 rows_ = 0;
  u32 numbers_ = 0;
};

/// Calls use(a T, run, the run's offset in a stored chunk), where T is as large as a number.
template <class Use>
WL_DEVICE void each_stored_run(const PanelRows& rows, Use use) {
  with_bits(rows.number_bytes, [&](auto bits) {
    u32 at = 0;
    rows.each_row([&](const PanelRow& row) {
      for (u32 k = 0; k < row.shape.runs; ++k) {
        use(bits, row.run(k), at);
        at += row.shape.count(k) * sizeof bits;
      }
    });
  });
}

WL_DEVICE void write_stored(const PanelRows& rows, std::byte* chunk) {
  each_stored_run(rows, [&]<class T>(T, const Run& run, u32 at) {
    copy_lanes<T>(chunk + at, sizeof(T), run.bytes, run.stride, run.count);
  });
}

WL_DEVICE void read_stored(const PanelRows& rows, const std::byte* chunk) {
  each_stored_run(rows, [&]<class T>(T, const Run& run, u32 at) {
    copy_lanes<T>(run.bytes, run.stride, chunk + at, sizeof(T), run.count);
  });
}

WL_DEVICE void fill_tile(const PanelRows& rows, u64 value) {
  each_stored_run(rows, [&]<class T>(T, const Run& run, u32 /*at*/) {
    store_mapped<T, 1>(
        run.bytes, 0, 1, run.count, run.stride, false, [](u32) WL_LAMBDA { return Lanes(0U); },
        [value](u32, T) { return static_cast<T>(value); });
  });
}

}  // namespace widelane::WL_LEVEL
