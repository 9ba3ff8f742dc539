// Copying between the blocks of pools and part of a dense stack, [pools, heads, tokens, channels].
#pragma once

#include <cstddef>

#include "core/portable.hpp"
#include "link/float8_widening.hpp"
#include "widelane/batch.hpp"

namespace widelane {

/// The bytes of a dense tensor from `first` up to `last`, which lie at `data`.
struct Window {
  std::byte* data;
  u64 first, last;
};

struct BlockCopy {
  /// Strides are in bytes.
  struct Pool {
    std::byte* data;
    std::int64_t block, head, token, unit;
    /// Where its block table starts in `blocks`.
    u32 table, block_tokens;
  };

  /// A place in the stack. `token` counts from the start of the tables' first blocks.
  struct Place {
    u32 pool, head, token, unit;
  };

  const Pool* pools;
  /// The pools' block tables, one after another. The tokens of a negative block are skipped.
  const std::int64_t* blocks;
  /// Unless it is null, nothing is copied once this tells of a failure, which goes on to `report`.
  const Status* status;
  Status* report;
  Window window;
  bool to_window;
  /// If it has fraction bits, the pools are of this float8 type and the window is bfloat16.
  Float8 widened;
  u32 unit;  ///< The bytes of one access to the window.
  u32 row_units, heads, tokens;
  /// The stack's first token, and those that are copied.
  u32 lead, first_token, last_token;

  [[nodiscard]] WL_INLINE Place place_of(u64 index) const {
    const u64 row = index / row_units;
    const auto plane = static_cast<u32>(row / tokens);
    return {plane / heads, plane % heads, static_cast<u32>(row - u64{plane} * tokens) + lead,
            static_cast<u32>(index - row * row_units)};
  }
  [[nodiscard]] WL_INLINE bool takes(const Place& place) const {
    return place.token >= first_token && place.token < last_token;
  }
  /// For a place that it takes. Null if the block is to be skipped.
  [[nodiscard]] WL_INLINE std::byte* address_of(const Place& place) const {
    const Pool& pool = pools[place.pool];
    const std::int64_t block = blocks[pool.table + place.token / pool.block_tokens];
    if (block < 0) return nullptr;
    return pool.data + block * pool.block + place.head * pool.head +
           place.token % pool.block_tokens * pool.token + place.unit * pool.unit;
  }
};

/// On the current device, which can address all that `copy` points to.
void launch_block_copy(const BlockCopy& copy, Stream stream);

}  // namespace widelane
