// Tiles that need no entropy coder: those that are stored uncoded, and those with a single value.
#pragma once

#include "codec/lossless/rows.hpp"

namespace widelane::WL_LEVEL {

WL_DEVICE void copy_bytes(std::byte* to, const std::byte* from, u32 bytes) {
  u32 at = 0;
  if (can_access(to, reinterpret_cast<std::uintptr_t>(from), 4)) {
    for (; at + 4 * kLanes <= bytes; at += 4 * kLanes) {
      store_lanes<u32>(to + at, load_lanes<u32>(from + at));
    }
  }
  for (; at < bytes; at += kLanes) {
    const u32 count = lesser(bytes - at, +kLanes);
    store_lanes<u8>(to + at, load_lanes<u8>(from + at, count), count);
  }
}

/// Calls use(row, offset in a stored chunk, bytes) on each row.
template <class Use>
WL_DEVICE void each_stored_row(const TileRows& rows, Use use) {
  for (u32 row = 0; row < rows.tile.rows; ++row) {
    use(rows.row(row), row * rows.tile.columns * rows.number_bytes,
        rows.tile.columns_in(row) * rows.number_bytes);
  }
}

WL_DEVICE void write_stored(const TileRows& rows, std::byte* chunk) {
  each_stored_row(
      rows, [&](const std::byte* row, u32 at, u32 bytes) { copy_bytes(chunk + at, row, bytes); });
}

WL_DEVICE void read_stored(const TileRows& rows, const std::byte* chunk) {
  each_stored_row(rows,
                  [&](std::byte* row, u32 at, u32 bytes) { copy_bytes(row, chunk + at, bytes); });
}

WL_DEVICE void fill_tile(const TileRows& rows, u64 value) {
  for (u32 size = rows.number_bytes; size < 8; size *= 2) {
    value = (value & ((u64{1} << 8 * size) - 1)) * ((u64{1} << 8 * size) + 1);
  }
  const auto low = static_cast<u32>(value);
  const auto high = static_cast<u32>(value >> 32);
  const Lanes lane = lane_index();
  const Lanes words = select((lane & 1U) == 0U, low, high);
  Lanes bytes = select((lane & 4U) == 0U, low, high);
  bytes = select((lane & 2U) == 0U, bytes, bytes >> 16);
  bytes = select((lane & 1U) == 0U, bytes, bytes >> 8);
  const bool aligned = rows.is_aligned();
  each_stored_row(rows, [&](std::byte* row, u32 /*at*/, u32 size) {
    u32 at = 0;
    for (; aligned && at + 4 * kLanes <= size; at += 4 * kLanes) store_lanes<u32>(row + at, words);
    for (; at < size; at += kLanes) store_lanes<u8>(row + at, bytes, lesser(size - at, +kLanes));
  });
}

}  // namespace widelane::WL_LEVEL
