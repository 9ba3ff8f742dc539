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
  /// The range of rows to attend to. It is never empty.
  u32 first, last;
  Number number;
  /// The bits of `fixed`, or 0 for a raw page.
  u32 bits;
  FixedChunk parts;
  /// The keys that will be read next. It is only used for prefetching.
  const std::byte* next_keys = keys;
};

/// The state of the online softmax over some of a sequence's tokens. The weights are exp(score -
/// peak), and the outputs have not yet been divided by their sum.
struct Partial {
  float peaks[kQueries];
  float sums[kQueries];
  /// [strips, queries, 64]. The scaled queries have the same layout.
  float* outputs;
};

}  // namespace widelane::attention
