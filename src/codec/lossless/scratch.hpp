// The scratch memory of the encoders whose chunks vary in length. A chunk stays there until the
// lengths before it, and so its offset in the frame, are known.
#pragma once

#include <cstddef>

#include "format/layout.hpp"

namespace widelane::lossless {

/// An encoder stops once its output exceeds the tile's own size, by when it has written at most
/// this many more bytes.
inline constexpr u32 kOvershootBytes = 4096;
inline constexpr u32 kMaxSlotBytes = kMaxTileRows * kTileColumns * 8 + kOvershootBytes;
static_assert(kMaxTileNumbers <= kMaxTileRows * kTileColumns);

WL_INLINE u32 slot_bytes(const Layout& layout) { return layout.chunk_bytes + kOvershootBytes; }

/// The float encoder keeps its chunks in shared memory, and needs scratch only for lookback.cuh:
/// two slots for each chunk, and one flag.
inline u64 lookback_bytes(const Layout& /*layout*/, u32 count) {
  return (2 * u64{count} + 1) * sizeof(Quad);
}

/// The GPU scratch of the rANS encoders: a slot for each chunk, followed by the chunks' lengths.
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
