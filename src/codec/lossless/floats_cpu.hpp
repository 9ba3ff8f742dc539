// The float coder on the CPU, where one thread codes a tile's parts one after another.
#pragma once

#include "codec/lossless/float_decoder.hpp"
#include "codec/lossless/float_encoder.hpp"
#include "codec/lossless/tile_coder.hpp"

namespace widelane::lossless {

template <Number kNumber>
inline constexpr EncodingTables kEncodingTables = make_encoding_tables<kNumber>();
template <Number kNumber>
inline constexpr DecodingTables<kNumber> kDecodingTables = make_decoding_tables<kNumber>();

}  // namespace widelane::lossless

namespace widelane::WL_LEVEL {

/// Adapts the float encoder to the interface that encode_tile() expects.
template <Number kNumber>
struct FloatTileEncoder {
  WL_INLINE u32 encode(const TileRows& tile, std::byte* chunk) const {
    using namespace lossless;
    const u32 parts = parts_in<kNumber>(tile);
    TileStats<kNumber> stats{};
    for (u32 k = 0; k < parts; ++k) stats.sample(part_of<kNumber>(tile, k), tile.tile.rows);
    for (u32 k = 0; k < parts && stats.needs_full_scan(); ++k)
      stats.scan_all(part_of<kNumber>(tile, k));
    if (stats.is_constant()) return write_constant_chunk(chunk, stats.ones);

    FloatModel<kNumber> model = stats.choose_model();
    const FloatEncoder<kNumber> encoder(kEncodingTables<kNumber>, model);
    BitstreamWriter bitstreams;
    BitAppender all(chunk + kBitstreamsAt);
    u32 lengths[kMostParts * kLanes];
    for (u32 part = 0; part < parts; ++part) {
      const TileRows rows = part_of<kNumber>(tile, part);
      store(lengths + part * kLanes, encoder.encode(rows, bitstreams, [&] { return rows; }));
      bitstreams.append_to(all);
    }

    u32 shortest = kMostBitstreamBits;
    u32 longest = 0;
    for (u32 k = 0; k < parts * kLanes; ++k) {
      shortest = lesser(shortest, lengths[k]);
      longest = greater(longest, lengths[k]);
    }
    FloatHead& head = model.head;
    head.span_lengths(shortest, longest);
    const u32 length = head.chunk_bytes(parts, all.length());
    const u32 bitstreams_end = kBitstreamsAt + ceil_div(all.length(), 8U);
    memset(chunk + bitstreams_end, 0, length - bitstreams_end);
    BitAppender fields(chunk + length - head.lengths_bytes(parts));
    for (u32 k = 0; k < parts * kLanes; ++k) fields.put(lengths[k] - shortest, head.width);
    swap_words(chunk + kBitstreamsAt, chunk + kBitstreamsAt, length - kBitstreamsAt);
    store(chunk, head);
    store_lanes<u32>(chunk + kShapesAt, model.shapes);
    return length;
  }
};

template <Number kNumber>
WL_INLINE bool decode_float_tile(const Chunk& chunk, const TileRows& tile) {
  alignas(64) std::byte words[kMostFloatTileBytes + lossless::kOverrunBytes];
  if (chunk.length < tile.stored_bytes()) swap_words(words, chunk.bytes, chunk.length);
  const FloatDecoder<kNumber> decoder(lossless::kDecodingTables<kNumber>, chunk.bytes, words,
                                      chunk.length);
  for (u32 part = 0; part < greater(parts_in<kNumber>(tile), 1U); ++part) {
    if (!decoder.decode(tile, part)) return false;
  }
  return true;
}

}  // namespace widelane::WL_LEVEL
