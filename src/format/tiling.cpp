#include "format/tiling.hpp"

namespace widelane {
namespace {

// How many of the tensor's rows to lay side by side as one row, so that padding it to a multiple of
// 64 columns wastes at most 1/32.
u64 fold_of(u64 channels) {
  u64 fold = 1;
  while (32 * (-(channels * fold) % kTileColumns) > channels * fold) fold *= 2;
  return fold;
}

Tiling cut(u64 groups, u64 group_numbers, u64 width, bool by_channel,
           u64 most_rows = kMaxTileRows) {
  const u64 rows = ceil_div(group_numbers, width);
  const u64 bands = greater<u64>(ceil_div(rows, most_rows), 1);
  return {groups,
          group_numbers,
          width,
          static_cast<u32>(ceil_div(rows, bands)),
          static_cast<u32>(bands),
          static_cast<u32>(ceil_div<u64>(width, kTileColumns)),
          by_channel};
}

Tiling cut_flat(u64 numbers, u64 most_rows = kMaxTileRows) {
  return cut(1, numbers, kTileColumns, false, most_rows);
}

}  // namespace

Tiling lossless_tiling(u64 groups, u64 rows, u64 channels, u32 most_rows) {
  // With fewer rows than this, storing a model for each channel costs more bytes than it saves.
  constexpr u64 kLeastRows = 128;
  const u64 numbers = groups * rows * channels;
  if (numbers == 0) return cut_flat(0);
  const u64 fold = fold_of(channels);
  if (rows >= kLeastRows * fold)
    return cut(groups, rows * channels, channels * fold, true, most_rows);
  if (groups * rows >= kLeastRows * fold) return cut(1, numbers, channels * fold, true, most_rows);
  return cut_flat(numbers, most_rows);
}

Tiling float8_tiling(u64 numbers) {
  const u64 tile = numbers <= kSmallFloatTensor ? kMostFloatTileBytes / 2 : kMostFloatTileBytes;
  Tiling tiling = cut_flat(numbers, tile / kTileColumns);
  // Only the last tile is short, so that all the others take the fast loops.
  if (tiling.bands > 1) tiling.band_rows = tile / kTileColumns;
  return tiling;
}

Tiling fixed_tiling(u64 groups, u64 rows, u64 channels) {
  const u64 numbers = groups * rows * channels;
  if (numbers == 0) return cut_flat(0);
  if (rows == 1) return groups == 1 ? cut_flat(numbers) : fixed_tiling(1, groups, channels);
  const u64 fold = fold_of(channels);
  if (rows >= 64 && rows >= 32 * fold) return cut(groups, rows * channels, channels * fold, true);
  return cut_flat(numbers);
}

}  // namespace widelane
