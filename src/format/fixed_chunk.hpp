// Where the parts of a `fixed` chunk lie. Every chunk of a frame has the same layout.
#pragma once

#include "core/portable.hpp"
#include "format/tiling.hpp"

namespace widelane {

struct FixedChunk {
  static constexpr u32 kMaxExactRows = 8;

  u32 exact_rows;
  u32 code_bytes;  ///< The bytes of codes in one row.
  /// The bytes of an exact row that lie at `exact`. Its first `code_bytes` replace its codes.
  u32 rest_bytes;
  // The byte offsets of the chunk's parts, and its size. The channels' means are at offset 0. There
  // are no means or gains unless the tiling is by channel.
  u32 gains, scales, exact, codes, bytes;

  WL_INLINE static FixedChunk of(const Tiling& tiling, u32 number_bytes, u32 bits) {
    const u32 rows = tiling.band_rows;
    const u32 channels = tiling.by_channel ? kTileColumns : 0;
    FixedChunk chunk{};
    chunk.exact_rows = tiling.by_channel ? lesser(rows / 16, 4 + rows / 320) : (rows + 32) / 64;
    chunk.code_bytes = kTileColumns * bits / 8;
    chunk.rest_bytes = kTileColumns * number_bytes - chunk.code_bytes;
    chunk.gains = channels * number_bytes;
    chunk.scales = chunk.gains + channels;
    chunk.exact = chunk.scales + pad16(2 * rows);
    chunk.codes = chunk.exact + pad16(chunk.exact_rows * chunk.rest_bytes);
    chunk.bytes = chunk.codes + pad16(rows * chunk.code_bytes);
    return chunk;
  }

  [[nodiscard]] WL_INLINE u32 codes_of(u32 row) const { return codes + row * code_bytes; }
  /// The offset of byte `at` of `row`, which is exact row number `rank` of the chunk.
  [[nodiscard]] WL_INLINE u32 exact_byte(u32 row, u32 rank, u32 at) const {
    return at < code_bytes ? codes_of(row) + at : exact + rank * rest_bytes + at - code_bytes;
  }
};

}  // namespace widelane
