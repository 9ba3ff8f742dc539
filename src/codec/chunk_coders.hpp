// The functions that run each chunk coder of format/coder.hpp, on the CPU and on a GPU.
#pragma once

#include "codec/job.hpp"

namespace widelane {

/// The jobs of one kernel launch, whose chunks are numbered consecutively across them.
struct Jobs {
  Job first;
  const Job* table;  ///< All the jobs, in device memory. It is not read if there is only one.
  u32 count;
  u32 chunks;

  /// The job that a chunk of the launch belongs to, by binary search.
  [[nodiscard]] WL_DEVICE const Job& owner_of(u32 chunk) const {
    if (count == 1) return first;
    u32 low = 0;
    for (u32 high = count; high - low > 1;) {
      const u32 middle = (low + high) / 2;
      if (table[middle].ahead <= chunk) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return table[low];
  }
};

/// Queues the kernels for jobs that share their coder and kernel variant. `chunk_bytes` is the
/// largest among their layouts.
using Launcher = void(const Jobs& jobs, u32 chunk_bytes, Stream stream);

// Each is defined beside its kernel, or in run_gpu_absent.cpp in a build without CUDA.
Launcher launch_raw_encode, launch_raw_decode;
Launcher launch_fixed_encode, launch_fixed_decode;
Launcher launch_floats_encode, launch_floats_decode;
Launcher launch_float8_encode, launch_float8_decode;
Launcher launch_planes_encode, launch_planes_decode;
Launcher launch_panels_encode, launch_panels_decode;

struct FrameSum;
using SumLauncher = void(const FrameSum& sum, Stream stream);
SumLauncher launch_fixed_sum, launch_floats_sum;

struct ChunkCoder {
  /// The device memory that encoding `count` chunks needs.
  u64 (*scratch_bytes)(const Layout& layout, u32 count);
  /// Jobs of this coder can share a launch if this gives the same number for their layouts.
  u32 (*kernel_variant)(const Layout& layout);
  Launcher* launch_encode;
  Launcher* launch_decode;
  /// Writes chunk `i` of the job to `chunk`, and returns its length. `chunk` is the final position
  /// if the coder knows its size, and otherwise a buffer of lossless::slot_bytes().
  u32 (*encode_on_cpu)(const Job& job, u32 i, std::byte* chunk);
  /// Restores chunk `i` of the job. Returns false if its bytes break the format's rules.
  bool (*decode_on_cpu)(const Job& job, u32 i, const Chunk& chunk);
  /// Null unless a kernel decodes and sums such frames (see sum.hpp).
  SumLauncher* launch_sum = nullptr;
};

/// Throws for video, which the host drives clip by clip (video/frames.hpp), and so has no jobs.
const ChunkCoder& chunk_coder_of(const Layout& layout);

}  // namespace widelane
