// One tile to one lossless chunk and back, on either kind of lanes. A chunk as long as the tile's
// padded bytes is those bytes; a shorter one starts with a ChunkHead. The rows are TileRows or
// PanelRows.
#pragma once

#include "codec/job.hpp"
#include "codec/lossless/float_decoder.hpp"
#include "codec/lossless/float_encoder.hpp"
#include "codec/lossless/plane_coder.hpp"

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

/// Returns the chunk's length. `chunk` holds lossless::slot_bytes().
template <class AnyRows, class Encoder>
WL_DEVICE u32 encode_tile(const AnyRows& rows, const Encoder& encoder, std::byte* chunk) {
  const u32 stored = rows.stored_bytes();
  const u32 length = stored > sizeof(ChunkHead) ? encoder.encode(rows, chunk) : kGaveUp;
  if (length < stored) return length;
  sync_lanes();
  write_stored(rows, chunk);
  pad_chunk(chunk, rows.count() * rows.number_bytes);
  return stored;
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

/// Safe on any bytes. False if they break the format's rules. `words` is left as the stream left
/// it.
template <class Decoder, class AnyRows>
WL_DEVICE bool decode_tile(const Chunk& chunk, const Decoder& decoder, WordReader& words,
                           const AnyRows& rows) {
  if (chunk.length == rows.stored_bytes()) {
    read_stored(rows, chunk.bytes);
    return true;
  }
  if (chunk.length < sizeof(ChunkHead) || chunk.length > rows.stored_bytes()) return false;
  const auto head = bits_as<ChunkHead>(load_common(chunk.bytes));
  if (head.mode == ChunkMode::kConstant) {
    fill_tile(rows, head.value);
    return chunk.length == sizeof head;
  }
  if (head.value > chunk.length || head.value % sizeof(Quad) != 0 || head.words > chunk.length ||
      head.length() != chunk.length) {
    return false;
  }
  const Lanes state = load_lanes<u32>(chunk.bytes + head.states_at());
  if (any(state < kLeastState)) return false;
  words.open(chunk.bytes, head.words_at(), head.words);
  RansDecoder stream(words, state);
  const bool sound = decoder.decode(chunk.bytes, head, stream, rows);
  words = stream.words();
  return sound && stream.is_spent();
}

}  // namespace widelane::WL_LEVEL
