// Where lossless chunks wait until their lengths, and so their places in the frame, are known.
#pragma once

#include <cstddef>

#include "format/layout.hpp"

namespace widelane::lossless {

/// An encoder gives up once it passes the tile's own size, and has written at most this much more.
inline constexpr u32 kOvershootBytes = 4096;
inline constexpr u32 kMaxSlotBytes = kMaxTileRows * kTileColumns * 8 + kOvershootBytes;
static_assert(kMaxTileNumbers <= kMaxTileRows * kTileColumns);

WL_INLINE u32 slot_bytes(const Layout& layout) { return layout.chunk_bytes + kOvershootBytes; }

/// The float encoder keeps its chunks in shared memory, and needs scratch only for lookback.cuh:
/// two slots for each chunk, and one flag.
inline u64 lookback_bytes(const Layout& /*layout*/, u32 count) {
  return (2 * u64{count} + 1) * sizeof(Quad);
}

/// On a GPU: a slot for each chunk, then each chunk's length.
struct Scratch {
  WL_INLINE static u64 bytes(const Layout& layout, u32 count) {
    return pad16(u64{count} * (slot_bytes(layout) + sizeof(u32)));
  }
  WL_INLINE static std::byte* slot(std::byte* scratch, const Layout& layout, u32 i) {
    return scratch + u64{i} * slot_bytes(layout);
  }
  WL_INLINE static u32* lengths(std::byte* scratch, const Layout& layout, u32 count) {
    return reinterpret_cast<u32*>(slot(scratch, layout, count));
  }
};

}  // namespace widelane::lossless
