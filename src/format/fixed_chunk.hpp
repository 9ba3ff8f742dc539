// Where the parts of a `fixed` chunk lie. Every chunk of a frame has the same layout.
#pragma once

#include "core/portable.hpp"
#include "format/tiling.hpp"

namespace widelane {

struct FixedChunk {
  static constexpr u32 kMaxExactRows = 8;

  u32 exact_rows;
  // Offsets in bytes. The channels' means are at 0; a tiling not by channel has no means or gains.
  u32 gains, scales, exact, codes, bytes;

  WL_INLINE static FixedChunk of(const Tiling& tiling, u32 number_bytes, u32 bits) {
    const u32 rows = tiling.band_rows;
    const u32 channels = tiling.by_channel ? kTileColumns : 0;
    FixedChunk chunk{};
    chunk.exact_rows = tiling.by_channel ? lesser(rows / 16, 4 + rows / 320) : (rows + 32) / 64;
    chunk.gains = channels * number_bytes;
    chunk.scales = chunk.gains + channels;
    chunk.exact = chunk.scales + pad16(2 * rows);
    chunk.codes = chunk.exact + chunk.exact_rows * kTileColumns * number_bytes;
    chunk.bytes = chunk.codes + pad16(rows * 8 * bits);
    return chunk;
  }
};

}  // namespace widelane
