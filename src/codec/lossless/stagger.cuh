// A launch's first blocks would all fetch at once, and none would have its tile until nearly all
// did. So those that share an SM take turns, and the first is coding while the last still waits.
#pragma once

#include "codec/launch.cuh"

namespace widelane {

struct Stagger {
  u32 sms;
  u32 blocks;  ///< That start together, or 0 if each has an SM.
  u32 cycles;  ///< In a turn.

  /// For blocks that have `room` bytes of dynamic shared memory, and may start when the block
  /// before them has fetched about `bytes`.
  static Stagger of(const Jobs& jobs, u32 smem_bytes, u32 bytes) {
    constexpr u32 kStaticSmemBytes = 7 << 10;
    constexpr u32 kMostBlocksPerSm = 4;
    constexpr u32 kBytesACycle = 16;  // An SM's share of an H100's memory.
    const auto sms = static_cast<u32>(gpu::multiprocessors());
    if (jobs.chunks <= sms) return {1, 0, 0};
    int device = 0;
    int shared = 0;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&shared, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device);
    return {sms, sms * lesser(shared / (smem_bytes + kStaticSmemBytes), kMostBlocksPerSm),
            bytes / kBytesACycle};
  }

  WL_DEVICE void delay_start() const {
    if (blockIdx.x >= blocks) return;
    const auto end = clock64() + blockIdx.x / sms * cycles;
    while (clock64() < end) __nanosleep(100);
  }
};

}  // namespace widelane
