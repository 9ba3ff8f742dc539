// A section's work on the current GPU: kernels.cu, or kernels_absent.cpp in a build without CUDA.
#pragma once

#include "codec/calibrated/section.hpp"
#include "codec/job.hpp"

namespace widelane::calibrated {

/// A section's chunks, side by side in device memory.
struct Packed {
  std::byte* bytes;
  /// The entry of its first chunk. An encoder counts their ends from `bytes`.
  IndexEntry* index;
  u64 begin;  ///< For a decoder, the offset in the frame of `bytes`.
  u64 seed;
};

/// An encoder's chunks before they are packed: slot_bytes() and a length for each.
struct Slots {
  std::byte* bytes;
  u32* lengths;
};

/// Between the cache and `rows`.
void queue_rope(const Section& section, Direction direction, Stream stream);
void queue_features(const Section& section, Direction direction, Stream stream);
/// Also finds the tokens that must stay exact. For video it does only that.
void queue_quantising(const Section& section, Stream stream);
/// From the integers to chunks.
void queue_encoding(const Section& section, const Slots& slots, Stream stream);
void queue_packing(const Section& section, const Slots& slots, const Packed& packed, Stream stream);
/// The way back. The index has been checked. A failed chunk sets `status`.
void queue_decoding(const Section& section, const Packed& packed, Status* status, Stream stream);
/// Between the cache and `count` dense rows.
void queue_exact(const Section& section, const u32* tokens, u32 count, std::byte* rows,
                 Direction direction, Stream stream);

}  // namespace widelane::calibrated
