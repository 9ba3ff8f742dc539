// Queues the steps of a section on the current GPU. They are defined in kernels.cu, or in
// kernels_absent.cpp in a build without CUDA.
#pragma once

#include "codec/calibrated/section.hpp"
#include "codec/job.hpp"

namespace widelane::calibrated {

/// A section's chunks, contiguous in device memory.
struct Packed {
  std::byte* bytes;
  /// The index entry of the first chunk. An encoder writes end offsets relative to `bytes`.
  IndexEntry* index;
  u64 begin;  ///< For a decoder, the offset in the frame of `bytes`.
  u64 seed;
};

/// An encoder's chunks before they are packed: slot_bytes() and a length for each.
struct Slots {
  std::byte* bytes;
  u32* lengths;
};

/// Encoding undoes RoPE and standardises, from the cache to `rows`. Decoding does the reverse.
void queue_rope(const Section& section, Direction direction, Stream stream);
void queue_features(const Section& section, Direction direction, Stream stream);
/// Writes each token's report, and quantises its coefficients unless video carries them.
void queue_quantising(const Section& section, Stream stream);
/// Codes the quantised coefficients into `slots` with rANS. queue_packing() then compacts them.
void queue_encoding(const Section& section, const Slots& slots, Stream stream);
void queue_packing(const Section& section, const Slots& slots, const Packed& packed, Stream stream);
/// Decodes chunks to coefficients. The index must have been checked. A failed chunk sets `status`.
void queue_decoding(const Section& section, const Packed& packed, Status* status, Stream stream);
/// Copies `count` tokens from the cache to dense rows, or back when decoding.
void queue_exact(const Section& section, const u32* tokens, u32 count, std::byte* rows,
                 Direction direction, Stream stream);

}  // namespace widelane::calibrated
