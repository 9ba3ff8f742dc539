// The coders of floats on the CPU, where one thread codes a tile's parts one after another.
#pragma once

#include "codec/lossless/float8_decoder.hpp"
#include "codec/lossless/float8_encoder.hpp"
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

/// Writes a chunk of prefix codes, and returns its length. encode_part(index, bitstreams) returns
/// the lengths of the bitstreams that it has written.
template <class EncodePart>
WL_INLINE u32 write_chunk(std::byte* chunk, FloatHead head, const Lanes& model, u32 parts,
                          EncodePart encode_part) {
  using namespace lossless;
  BitstreamWriter bitstreams;
  BitAppender all(chunk + kBitstreamsAt);
  u32 lengths[kMostParts * kLanes];
  for (u32 part = 0; part < parts; ++part) {
    store(lengths + part * kLanes, encode_part(part, bitstreams));
    bitstreams.append_to(all);
  }

  u32 shortest = kMostBitstreamBits;
  u32 longest = 0;
  for (u32 k = 0; k < parts * kLanes; ++k) {
    shortest = lesser(shortest, lengths[k]);
    longest = greater(longest, lengths[k]);
  }
  head.span_lengths(shortest, longest);
  const u32 length = head.chunk_bytes(parts, all.length());
  const u32 bitstreams_end = kBitstreamsAt + ceil_div(all.length(), 8U);
  memset(chunk + bitstreams_end, 0, length - bitstreams_end);
  BitAppender fields(chunk + length - head.lengths_bytes(parts));
  for (u32 k = 0; k < parts * kLanes; ++k) fields.put(lengths[k] - shortest, head.width);
  swap_words(chunk + kBitstreamsAt, chunk + kBitstreamsAt, length - kBitstreamsAt);
  store(chunk, head);
  store_lanes<u32>(chunk + kShapesAt, model);
  return length;
}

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

    const FloatModel<kNumber> model = stats.choose_model();
    const FloatEncoder<kNumber> encoder(kEncodingTables<kNumber>, model);
    return write_chunk(chunk, model.head, model.shapes, parts,
                       [&](u32 index, BitstreamWriter& bitstreams) WL_LAMBDA {
                         const TileRows part = part_of<kNumber>(tile, index);
                         return encoder.encode(part, bitstreams, [&] { return part; });
                       });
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

/// The same for 8-bit floats. Its tile is a ByteRun::as_row().
struct Float8TileEncoder {
  WL_INLINE static u32 encode(const TileRows& row, std::byte* chunk) {
    const ByteRun tile{row.numbers, row.count()};
    u32 counts[float8::kValues] = {};
    for (u32 k = 0; k < tile.parts(); ++k) count_bytes(tile.part(k), k, tile.size, counts);
    const u32 first = load<u8>(tile.data);
    if (has_counted_only(first, counts) && holds_only(first, tile))
      return write_constant_chunk(chunk, first);

    const Float8Code code = Float8Code::fit(counts);
    Float8EncodingTable table;
    table.build(code);
    return write_chunk(chunk, {FloatMode::kDense, 0, 0, 0, 0}, code.lengths(), tile.parts(),
                       [&](u32 index, BitstreamWriter& bitstreams) WL_LAMBDA {
                         const ByteRun part = tile.part(index);
                         return Float8Encoder(table).encode(part, bitstreams, [&] { return part; });
                       });
  }
};

WL_INLINE bool decode_float8_tile(const Chunk& chunk, const ByteRun& tile) {
  alignas(64) std::byte words[kMostFloatTileBytes + lossless::kOverrunBytes];
  if (chunk.length < pad16(tile.size)) swap_words(words, chunk.bytes, chunk.length);
  const Float8Decoder decoder(tile, chunk.bytes, words, chunk.length);
  Float8DecodingTable table;
  if (!decoder.prepare(table)) return false;
  for (u32 part = 0; part < tile.parts(); ++part) {
    if (!decoder.decode(table, part)) return false;
  }
  return true;
}

}  // namespace widelane::WL_LEVEL
