// The tile coders, which are compiled once for each CpuLevel into a namespace of that name.
#pragma once

#include "codec/calibrated/section.hpp"
#include "codec/job.hpp"

namespace widelane {

struct CpuKernels {
  /// Returns the chunk's length. `chunk` holds lossless::slot_bytes().
  u32 (*encode_lossless)(const Layout&, const Tile&, const std::byte* numbers, std::byte* chunk);
  /// False if the chunk breaks the format's rules.
  bool (*decode_lossless)(const Layout&, const Tile&, const Chunk&, std::byte* numbers);
  /// The same for a tile of panels, by its number.
  u32 (*encode_panels)(const Layout&, u32 tile, const std::byte* tensor, std::byte* chunk);
  bool (*decode_panels)(const Layout&, u32 tile, const Chunk&, std::byte* tensor);
  void (*encode_fixed)(const Layout&, const Tile&, const std::byte* numbers, std::byte* chunk);
  void (*decode_fixed)(const Layout&, const Tile&, const std::byte* chunk, std::byte* numbers);
  /// Chunk `i` of a section. `chunk` holds its slot_bytes().
  u32 (*encode_calibrated)(const calibrated::Section&, u32 i, std::byte* chunk);
  bool (*decode_calibrated)(const calibrated::Section&, u32 i, const Chunk&);
};

/// Those of cpu_level().
const CpuKernels& cpu_kernels();

namespace baseline {
extern const CpuKernels kKernels;
}
namespace avx2 {
extern const CpuKernels kKernels;
}
namespace avx512 {
extern const CpuKernels kKernels;
}

}  // namespace widelane
