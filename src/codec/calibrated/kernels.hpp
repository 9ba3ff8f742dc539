// Queues the steps of sections on the current GPU. They are defined in kernels.cu, or in
// kernels_absent.cpp in a build without CUDA.
#pragma once

#include <span>

#include "codec/calibrated/section.hpp"
#include "codec/job.hpp"

namespace widelane::calibrated {

/// One launch works on up to this many sections, so that a short frame of many groups needs few.
inline constexpr u32 kMostSections = 6;
/// One to kMostSections, whose chunks follow each other in the frame, and which have the same
/// `run`.
using Sections = std::span<const Section>;

/// The sections' chunks, contiguous in device memory.
struct Packed {
  std::byte* bytes;
  /// The index entry of the first chunk. An encoder writes end offsets relative to `bytes`.
  IndexEntry* index;
  u64 begin;  ///< For a decoder, the offset in the frame of `bytes`.
  u64 seed;
};

/// Encoding undoes RoPE and standardises, from the cache to `rows`. Decoding does the reverse.
void queue_rope(Sections sections, Direction direction, Stream stream);
void queue_features(Sections sections, Direction direction, Stream stream);
/// Writes each token's report, and quantises its coefficients unless video carries them.
void queue_quantising(Sections sections, Stream stream);
/// Codes the quantised coefficients into the sections' `slots` with rANS, and writes each chunk's
/// length. queue_packing() then compacts them.
void queue_encoding(Sections sections, u32* lengths, Stream stream);
void queue_packing(Sections sections, const u32* lengths, const Packed& packed, Stream stream);
/// Decodes chunks to coefficients. The index must have been checked. A failed chunk sets `status`.
void queue_decoding(Sections sections, const Packed& packed, Status* status, Stream stream);
/// Copies `count` tokens from the cache to dense rows, or back when decoding.
void queue_exact(const Section& section, const u32* tokens, u32 count, std::byte* rows,
                 Direction direction, Stream stream);

}  // namespace widelane::calibrated
