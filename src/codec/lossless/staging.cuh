// How the decoders of prefix codes are launched. Each block stages one chunk in shared memory.
#pragma once

#include "codec/lossless/float_format.hpp"
#include "codec/lossless/stagger.cuh"

namespace widelane::lossless {

/// A block's dynamic shared memory: the chunk at any offset within a line, and room to overrun it.
inline u32 staged_bytes(u32 chunk_bytes) { return kLineBytes + chunk_bytes + kOverrunBytes; }

/// A coded chunk typically has two thirds of the most that it may have.
inline Stagger decode_stagger(const Jobs& jobs, u32 chunk_bytes) {
  return Stagger::of(jobs, staged_bytes(chunk_bytes), chunk_bytes / 3 * 2);
}

}  // namespace widelane::lossless
