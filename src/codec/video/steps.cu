// The kernels that run video's steps. MeasureTiles uses one block for each tile and one thread for
// each column. Every other step uses one thread for each index. Together they take a few percent of
// the time of the video engines.
#include "codec/video/steps.hpp"
#include "core/gpu.hpp"

namespace widelane::video {
namespace {

constexpr u32 kThreads = 256;

template <class Work>
__global__ void __launch_bounds__(kThreads) for_each(const __grid_constant__ Work work, u32 count) {
  const u32 i = blockIdx.x * kThreads + threadIdx.x;
  if (i < count) work(i);
}

__global__ void __launch_bounds__(kClipRow) measure(const __grid_constant__ MeasureTiles work) {
  __shared__ TileSmem smem;
  work(blockIdx.x, smem, [](u32 count, auto step) {
    for (u32 i = threadIdx.x; i < count; i += kClipRow) step(i);
    __syncthreads();
  });
}

template <class Work>
void launch(const Work& work, u32 count, cudaStream_t stream) {
  for_each<<<ceil_div(count, kThreads), kThreads, 0, stream>>>(work, count);
}

void launch(const MeasureTiles& work, u32 count, cudaStream_t stream) {
  measure<<<count, kClipRow, 0, stream>>>(work);
}

}  // namespace

void queue_step(const Step& step, u32 count, Stream stream) {
  std::visit(
      [&](const auto& work) { launch(work, count, static_cast<cudaStream_t>(stream.handle)); },
      step);
  gpu::check_launch();
}

}  // namespace widelane::video
