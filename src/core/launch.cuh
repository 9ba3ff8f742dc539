// Launching the kernels that a link waits for.
#pragma once

#include <cuda_runtime.h>

#include <utility>

#include "core/gpu.hpp"
#include "core/portable.hpp"

namespace widelane::gpu {

// Each file that includes this one gets its own.
static __global__ void mark_file() {}
static const KernelFile kThisFile(reinterpret_cast<const void*>(mark_file));

/// The GPU's clock, for deadlines.
WL_DEVICE u64 nanoseconds() {
  u64 time = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

struct LaunchShape {
  dim3 blocks, threads;
  std::size_t smem_bytes = 0;
  /// How far the kernel's priority lies below the highest.
  int steps_down = 0;
};

/// Like `<<<>>>`, but the priority is the kernel's own and not its stream's. So even on a caller's
/// stream, a coder gets the next free SMs before a model does. check_launch() reports a failure.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const LaunchShape& shape, Stream stream,
            Arguments&&... arguments) {
  cudaLaunchAttribute priority{cudaLaunchAttributePriority};
  priority.val.priority = highest_priority() + shape.steps_down;
  const cudaLaunchConfig_t config{shape.blocks,     shape.threads,
                                  shape.smem_bytes, static_cast<cudaStream_t>(stream.handle),
                                  &priority,        1};
  cudaLaunchKernelEx(&config, kernel, std::forward<Arguments>(arguments)...);
}

}  // namespace widelane::gpu
