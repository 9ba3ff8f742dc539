// Decodes byte planes with one warp for each tile, whose tables and ring buffer of words are in
// shared memory. It is bound by the latency of the serial rANS steps.
#include "codec/lossless/warp_decoder.cuh"

namespace widelane::warp {
namespace {

constexpr u32 kWarps = 4;

__global__ void __launch_bounds__(kWarps* kLanes) decode_planes(const __grid_constant__ Jobs jobs) {
  __shared__ Quad rings[kWarps][WordReader::kRingQuads];
  __shared__ PlaneDecoding warp_smem[kWarps];
  const u32 warp = warp_index();
  const u32 task = blockIdx.x * kWarps + warp;
  if (task >= jobs.chunks) return;
  const Job& job = jobs.owner_of(task);
  if (is_left_to_other_version(job)) return;
  const u32 i = task - job.ahead;
  const Tile tile = job.tile(i);
  decode_or_fail(job, i, TileRows{job.numbers_of(tile), tile, job.layout.number_bytes},
                 PlaneDecoder{warp_smem + warp}, rings[warp]);
}

}  // namespace
}  // namespace widelane::warp

namespace widelane {

void launch_planes_decode(const Jobs& jobs, u32 /*chunk_bytes*/, Stream stream) {
  using namespace warp;
  gpu::launch(decode_planes, {ceil_div(jobs.chunks, kWarps), kWarps * kLanes}, stream, jobs);
}

}  // namespace widelane
