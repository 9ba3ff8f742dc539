// Staggers the start of a kernel's first wave of blocks. If they all loaded their tiles at once
// they would share the bandwidth, and none could compute until nearly all had loaded. So the blocks
// on one SM start one after another, and the first computes while the last is still waiting.
#pragma once

#include "codec/launch.cuh"

namespace widelane {

struct Stagger {
  u32 sms;
  u32 blocks;  ///< The blocks in the first wave, or 0 if every block has its own SM.
  u32 cycles;  ///< The delay between two blocks on one SM.

  /// For blocks with `smem_bytes` of dynamic shared memory, each of which should start when the one
  /// before it has loaded about `bytes`.
  static Stagger of(const Jobs& jobs, u32 smem_bytes, u32 bytes) {
    constexpr u32 kStaticSmemBytes = 7 << 10;
    constexpr u32 kMostBlocksPerSm = 4;
    constexpr u32 kBytesACycle = 16;  // One SM's share of an H100's memory bandwidth.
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
