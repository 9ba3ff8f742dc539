// What the attention kernels read. A page is tiles of 512 tokens by 64 channels, in the order
// [keys and values, heads, strips]. A tile is raw and row-major, or a chunk of a `fixed` frame.
#pragma once

#include <cstddef>

#include "core/dtype.hpp"
#include "format/fixed_chunk.hpp"

namespace widelane::attention {

inline constexpr u32 kPageTokens = kMaxTileRows;
inline constexpr u32 kMostStrips = 8;
inline constexpr u32 kMostChannels = kMostStrips * kTileColumns;
/// The queries that share each pass over a page.
inline constexpr u32 kQueries = 4;

/// One head's part of a page.
struct HeadPage {
  const std::byte* keys;
  const std::byte* values;
  u64 tile_bytes;
  u32 strips;
  /// The rows that count. There is at least one.
  u32 first, last;
  Number number;
  /// 0 if it is raw.
  u32 bits;
  FixedChunk parts;
  /// Only a hint, of what to fetch early.
  const std::byte* next_keys = keys;
};

/// Attention over some of a sequence's tokens: its weights are exp(score - peak), not yet divided
/// by their sum.
struct Partial {
  float peaks[kQueries];
  float sums[kQueries];
  /// [strips, queries, 64], like the queries, which are scaled.
  float* outputs;
};

}  // namespace widelane::attention
