#include "format/panels.hpp"

namespace widelane {
namespace {

// A last axis of at most this size is taken to hold channels, such as colours. An axis shorter than
// this is not worth predicting along.
constexpr u64 kShortAxis = 16;

// The size of each part when `whole` is split evenly into as few parts of at most `most` as
// possible.
u32 even_part(u64 whole, u64 most) {
  return static_cast<u32>(ceil_div(whole, ceil_div(whole, most)));
}

}  // namespace

Paneling Paneling::of(const Shape& shape) {
  Paneling cut{};
  cut.tile_panels = 1;
  Shape axes = shape;
  std::erase(axes, 1);
  u64 numbers = 1;
  for (const std::int64_t size : axes) numbers *= size;
  if (numbers == 0) return cut;

  const auto last = [&]() -> u64 { return axes.empty() ? 1 : axes.back(); };
  const auto take = [&] {
    const u64 size = last();
    if (!axes.empty()) axes.pop_back();
    return size;
  };
  const u64 channels = axes.size() > 1 && last() <= kShortAxis ? take() : 1;
  const u64 width = take();
  const u64 height = take();
  const u64 lines = numbers / channels / width;

  cut.is_series = width < kShortAxis || lines < kShortAxis;
  const bool is_volume = !cut.is_series && channels == 1 && height >= kShortAxis;
  cut.planes = is_volume ? lines / height : channels;
  cut.plane_stride = is_volume ? height * width : 1;
  cut.depth = is_volume && last() <= kRowRuns ? last() : even_part(cut.planes, kRowRuns);
  cut.column_stride = channels;
  const u32 most_columns = cut.is_flat() ? kRowRuns * kRunNumbers : kRunNumbers;
  if (cut.is_series) {
    cut.length = numbers / channels;
    cut.columns = most_columns;
    cut.rows = ceil_div<u64>(cut.length, cut.columns);
    cut.row_stride = cut.columns * channels;
  } else {
    cut.length = width;
    cut.columns = even_part(width, most_columns);
    cut.rows = is_volume ? height : lines;
    cut.row_stride = width * channels;
  }
  const u32 most_rows = kMaxTileNumbers / (cut.depth * cut.columns);
  cut.band_rows = even_part(cut.rows, most_rows);
  // These counts fit in 32 bits, because panels average over 512 numbers when there are many.
  cut.groups = ceil_div<u64>(cut.planes, cut.depth);
  cut.strips = cut.is_series ? 1 : ceil_div<u64>(width, cut.columns);
  cut.panels = ceil_div<u64>(cut.rows, cut.band_rows) * cut.groups * cut.strips;
  cut.tile_panels = even_part(cut.panels, most_rows / cut.band_rows);
  return cut;
}

}  // namespace widelane
