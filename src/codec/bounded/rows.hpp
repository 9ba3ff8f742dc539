// The rows of a tile of panels, as runs of lanes.
#pragma once

#include "codec/lossless/chunk.hpp"
#include "codec/lossless/rows.hpp"
#include "format/layout.hpp"

namespace widelane::WL_LEVEL {

static_assert(kRunNumbers == kLanes);

/// A value for each number of a row.
struct RowLanes {
  Lanes runs[kRowRuns];
};

/// Where the numbers of a row lie.
struct PanelRow {
  static constexpr u32 kRuns = kRowRuns;

  std::byte* bytes;
  u64 run_stride;
  u32 stride;
  u32 counts[kRuns];

  [[nodiscard]] WL_DEVICE Run run(u32 k) const {
    return {bytes + k * run_stride, counts[k], stride};
  }
  [[nodiscard]] WL_DEVICE Mask present(u32 k) const { return lane_index() < counts[k]; }

  /// Starts to fetch a row like this one, `offset` bytes away.
  WL_DEVICE void prefetch_row(std::int64_t offset) const {
    WL_UNROLL
    for (u32 k = 0; k < kRuns; ++k) prefetch(run(k).bytes + offset, counts[k] * stride);
  }
};

class PanelRows {
 public:
  WL_DEVICE PanelRows(const Layout& layout, std::byte* tensor, u32 tile)
      : number_bytes(layout.number_bytes), cut_(layout.paneling), tensor_(tensor), tile_(tile) {
    for (u32 i = 0; i < panels(); ++i) {
      const Panel one = panel(i);
      rows_ += one.rows;
      numbers_ += one.numbers();
    }
  }

  [[nodiscard]] WL_DEVICE bool is_flat() const { return cut_.is_flat(); }
  [[nodiscard]] WL_DEVICE bool is_series() const { return cut_.is_series; }
  [[nodiscard]] WL_DEVICE u32 panels() const { return cut_.panels_in(tile_); }
  [[nodiscard]] WL_DEVICE Panel panel(u32 i) const { return cut_.panel(tile_, i); }
  [[nodiscard]] WL_DEVICE u32 rows() const { return rows_; }
  [[nodiscard]] WL_DEVICE u32 count() const { return numbers_; }
  [[nodiscard]] WL_DEVICE u32 stored_bytes() const { return pad16(numbers_ * number_bytes); }
  [[nodiscard]] WL_DEVICE u64 pitch() const { return cut_.row_stride * number_bytes; }

  [[nodiscard]] WL_DEVICE PanelRow row(const Panel& panel, u32 index) const {
    PanelRow row{tensor_ + panel.first * number_bytes + index * pitch(),
                 (is_flat() ? kLanes : cut_.plane_stride) * number_bytes,
                 cut_.column_stride * number_bytes,
                 {}};
    const u32 columns = panel.columns_in(index);
    WL_UNROLL
    for (u32 k = 0; k < kRowRuns; ++k) {
      row.counts[k] = is_flat()          ? lesser(columns - lesser(columns, k * kLanes), +kLanes)
                      : k < panel.planes ? columns
                                         : 0;
    }
    return row;
  }

  /// Calls use(panel, index of a row) on one row in `every`.
  template <class Use>
  WL_DEVICE void each_sample(u32 every, Use use) const {
    u32 index = every / 2;
    for (u32 i = 0; i < panels(); ++i) {
      const Panel one = panel(i);
      for (; index < one.rows; index += every) use(one, index);
      index -= one.rows;
    }
  }

  template <class Use>
  WL_DEVICE void each_row(Use use) const {
    each_sample(1, [&](const Panel& panel, u32 index) { use(row(panel, index)); });
  }

  /// Stops when `use` returns false.
  template <class Use>
  WL_DEVICE void each_row_backwards(Use use) const {
    for (u32 i = panels(); i-- > 0;) {
      const Panel one = panel(i);
      for (u32 index = one.rows; index-- > 0;) {
        if (!use(row(one, index))) return;
      }
    }
  }

  u32 number_bytes;

 private:
  const Paneling& cut_;
  std::byte* tensor_;
  u32 tile_;
  u32 rows_ = 0;
  u32 numbers_ = 0;
};

/// Calls use(a T, run, the run's offset in a stored chunk), where T is as large as a number.
template <class Use>
WL_DEVICE void each_stored_run(const PanelRows& rows, Use use) {
  u32 at = 0;
  rows.each_row([&](const PanelRow& row) {
    WL_UNROLL
    for (u32 k = 0; k < kRowRuns; ++k) {
      if (rows.number_bytes == 1) use(u8{}, row.run(k), at);
      if (rows.number_bytes == 2) use(u16{}, row.run(k), at);
      if (rows.number_bytes == 4) use(u32{}, row.run(k), at);
      if (rows.number_bytes == 8) use(u64{}, row.run(k), at);
      at += row.counts[k] * rows.number_bytes;
    }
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
    store_mapped<T>(run.bytes, 0U, run.count, run.stride, false,
                    [value](u32, T) { return static_cast<T>(value); });
  });
}

}  // namespace widelane::WL_LEVEL
