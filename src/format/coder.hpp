// The chunk coders. A user picks a codec, and the codec picks one of these for each dtype.
//
// This file has what a coder means for a frame's layout. The functions that run it belong to the
// layer above, and are in the table of codec/chunk_coders.cpp.
#pragma once

#include "core/portable.hpp"

namespace widelane {

/// Frames do not store these numbers: the coder follows from the codec, dtype and version.
enum class Coder : u8 {
  kRaw,     ///< 16 KiB of the tensor's bytes, unchanged.
  kFixed,   ///< A tile, rotated and quantised to a fixed number of bits.
  kFloats,  ///< A tile of floats of 16 bits or more, in prefix codes.
  kFloat8,  ///< A tile of 8-bit floats, in a prefix code of its own.
  kPlanes,  ///< A tile of bools or other one-byte types, in rANS by byte planes.
  kPanels,  ///< A tile of panels, predicted from neighbouring values, with rANS for the residuals.
  kClips,   ///< A clip of HEVC pictures.
};

struct CoderTraits {
  /// Whether the length of every chunk follows from the dtype and shape.
  bool knows_size = false;
  /// Whether a whole thread block codes each chunk. Otherwise one warp does, or a video engine.
  bool has_block_per_chunk = false;
  /// Whether a run of whole bands of chunks covers a contiguous range of the tensor's bytes.
  bool has_windows = false;
};

/// A switch and not an array, so that kernels can call it too.
WL_INLINE constexpr CoderTraits traits_of(Coder coder) {
  switch (coder) {
    case Coder::kRaw:
    case Coder::kFixed:
      return {.knows_size = true, .has_block_per_chunk = true, .has_windows = true};
    case Coder::kFloats:
    case Coder::kFloat8:
      return {.has_block_per_chunk = true, .has_windows = true};
    case Coder::kPlanes:
      return {.has_windows = true};
    case Coder::kPanels:
    case Coder::kClips:
      return {};
  }
  __builtin_unreachable();
}

}  // namespace widelane
