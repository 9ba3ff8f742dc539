// Blocks that fill every SM and only sleep. They wait for nothing, and end after a fixed time.
#include "core/launch.cuh"
#include "link/bridge.hpp"

namespace widelane {
namespace {

constexpr unsigned kThreads = 1024;
// A coder's last wave of blocks, and the start of a kernel that depends on it. Half of this loses
// most of the gain on an H200.
constexpr unsigned long long kNanoseconds = 30'000;

__global__ void __launch_bounds__(kThreads) bridge_to_next_transfer() {
  const unsigned long long start = gpu::nanoseconds();
  // The count bounds it on a GPU whose timer ticks seldom.
  for (int naps = 0; naps < 128 && gpu::nanoseconds() - start < kNanoseconds; ++naps)
    __nanosleep(500);
}

}  // namespace

Bridge::Bridge() {
  // Asking also loads the kernel, which would otherwise wait for the very model that it is meant
  // for.
  int each = 1;
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, bridge_to_next_transfer, kThreads, 0);
  blocks_ = each * gpu::multiprocessors();
}

void Bridge::launch(Stream stream) const {
  gpu::launch(bridge_to_next_transfer, {.blocks = blocks_, .threads = kThreads, .steps_down = 1},
              stream);
  gpu::check_launch();
}

}  // namespace widelane
