// Codes one tile as one chunk of rANS words, on the CPU or a GPU. A chunk that is as long as the
// tile's padded bytes holds those bytes uncoded; a shorter one starts with a ChunkHead. The rows
// are TileRows or PanelRows.
#pragma once

#include "codec/job.hpp"
#include "codec/lossless/plain_tile.hpp"
#include "codec/lossless/plane_coder.hpp"

namespace widelane::WL_LEVEL {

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

/// Decodes a chunk. It is safe on any bytes, and returns false if they break the format's rules.
/// `words` receives the reader's final state, which on a GPU has part of the checksum.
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
