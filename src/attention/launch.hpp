// The kernels of kernels.cu. They run on the current device, and all pointers are to its memory.
#pragma once

#include "attention/page.hpp"

namespace widelane::attention {

/// [rows, heads, tokens or queries, channels], with strides in bytes.
struct Vectors {
  std::byte* data;
  std::int64_t row, head, vector;
  Number number;
};

/// One page that one row of the batch attends to.
struct PageEntry {
  const std::byte* tiles;
  u32 row;
  /// The index of its partial result. The slots of one row are consecutive.
  u32 slot;
  u32 first, last;
};

/// Attention for `count` of each head's queries, from `first_query` on.
struct Pass {
  Vectors queries, outputs;
  float* log_sum_exps;
  /// [slots, heads, count, stride()]: a page's outputs, followed by their maximum score and sum of
  /// weights.
  float* partials;
  /// [rows + 1]: each row's first slot, followed by the total number of slots.
  const u32* row_slots;
  u32 rows, heads, each, channels, strips, first_query, count;
  float scale;
  // The rest describe the pages of one launch.
  const PageEntry* pages;
  Number number;
  u32 bits;
  u32 tile_bytes;
  FixedChunk parts;

  [[nodiscard]] WL_INLINE u32 stride() const { return strips * kTileColumns + 2; }
  [[nodiscard]] WL_INLINE float* partial(u32 slot, u32 head, u32 query) const {
    return partials + ((u64{slot} * heads + head) * count + query) * stride();
  }
};

void launch_attention(const Pass& pass, u32 pages, Stream stream);
void launch_merge(const Pass& pass, Stream stream);

/// Writes `count` keys and values into a raw page, from its row `first` on.
struct Filling {
  Vectors tokens[2];
  std::byte* tiles;
  u32 heads, channels, strips, first, count;
};

void launch_filling(const Filling& filling, Stream stream);

}  // namespace widelane::attention
