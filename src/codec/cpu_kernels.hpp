// The tile coders, which are compiled once for each CpuLevel into a namespace of that name.
#pragma once

#include "codec/calibrated/section.hpp"
#include "codec/job.hpp"

namespace widelane {

struct CpuKernels {
  /// ChunkCoder says what these two do.
  using Encode = u32 (*)(const Job&, u32 i, std::byte* chunk);
  using Decode = bool (*)(const Job&, u32 i, const Chunk&);

  Encode encode_fixed;
  Decode decode_fixed;
  Encode encode_floats;
  Decode decode_floats;
  Encode encode_float8;
  Decode decode_float8;
  Encode encode_planes;
  Decode decode_planes;
  Encode encode_panels;
  Decode decode_panels;
  /// These code chunk `i` of a `calibrated` section. `chunk` must hold the section's slot_bytes().
  u32 (*encode_calibrated)(const calibrated::Section&, u32 i, std::byte* chunk);
  bool (*decode_calibrated)(const calibrated::Section&, u32 i, const Chunk&);
};

/// The kernels for cpu_level().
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
