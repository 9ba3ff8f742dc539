// The layout of a rANS chunk: a ChunkHead, a model, the stack of words, and the 32 final states.
// Each is padded to 16 bytes.
#pragma once

#include "codec/entropy/rans.hpp"

namespace widelane::WL_LEVEL {

enum class ChunkMode : u8 { kConstant, kFloats, kSparseFloats, kPlanes, kLevels, kWideLevels };

struct alignas(16) ChunkHead {
  ChunkMode mode;
  u8 unused[3];
  u32 words;
  u64 value;  ///< The value of a constant tile. In other modes, the size of the model in bytes.

  [[nodiscard]] WL_DEVICE u32 words_at() const {
    return sizeof(ChunkHead) + static_cast<u32>(value);
  }
  [[nodiscard]] WL_DEVICE u32 states_at() const { return words_at() + pad16(2 * words); }
  [[nodiscard]] WL_DEVICE u32 length() const { return states_at() + kLanes * sizeof(u32); }
};

/// Zeroes the bytes from `end` up to a multiple of 16.
WL_DEVICE void pad_chunk(std::byte* chunk, u32 end) {
  store_lanes<u8>(chunk + end, 0U, pad16(end) - end);
}

/// Completes a chunk whose model and words are written. Returns its length.
WL_DEVICE u32 close_chunk(std::byte* chunk, ChunkHead head, const RansEncoder& encoder) {
  head.words = encoder.words();
  pad_chunk(chunk, head.words_at() + 2 * head.words);
  store_lanes<u32>(chunk + head.states_at(), encoder.state());
  if (is_leader()) store(chunk, head);
  return head.length();
}

WL_DEVICE u32 write_constant_chunk(std::byte* chunk, u64 value) {
  if (is_leader()) store(chunk, ChunkHead{ChunkMode::kConstant, {}, 0, value});
  return sizeof(ChunkHead);
}

/// The length that an encoder reports when coding does not make the tile smaller.
inline constexpr u32 kGaveUp = ~0U;

}  // namespace widelane::WL_LEVEL
