// Copying between the blocks of pools and part of a dense stack, [pools, heads, tokens, channels].
#pragma once

#include <cstddef>

#include "core/portable.hpp"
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
  };

  /// A place in the stack. `token` counts from the start of the first block.
  struct Place {
    u32 pool, head, token, unit;
  };

  const Pool* pools;
  const std::int64_t* blocks;
  /// Unless it is null, nothing is copied once this tells of a failure, which goes on to `report`.
  const Status* status;
  Status* report;
  Window window;
  bool to_window;
  u32 unit;  ///< The bytes of one access.
  u32 row_units, heads, tokens, block_tokens;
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
  [[nodiscard]] WL_INLINE std::byte* address_of(const Place& place) const {
    const Pool& pool = pools[place.pool];
    return pool.data + blocks[place.token / block_tokens] * pool.block + place.head * pool.head +
           place.token % block_tokens * pool.token + place.unit * pool.unit;
  }
};

/// On the current device, which can address all that `copy` points to.
void launch_block_copy(const BlockCopy& copy, Stream stream);

}  // namespace widelane
