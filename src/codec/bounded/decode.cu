// Decodes panels with one warp for each tile. It is bound by instruction issue. Chunks that hold
// byte planes need a table in shared memory for each warp, which would lower the occupancy for all
// chunks, so they have a separate kernel.
#include "codec/bounded/decoder.hpp"
#include "codec/lossless/warp_decoder.cuh"

namespace widelane::warp {
namespace {

constexpr u32 kMostWarps = 12;
constexpr u32 kLeastWarps = 4;
constexpr u32 kPlaneWarps = 4;

__device__ const bounded::DecodingTables kTables = bounded::make_decoding_tables();

// Calls use(i, rows) if this warp has a chunk, and whether it holds byte planes equals `planes`. A
// chunk that cannot be located counts as not holding planes, so exactly one kernel reports it.
template <class Use>
WL_DEVICE void with_own_chunk(const Jobs& jobs, bool planes, Job& job, Use use) {
  const u32 task = blockIdx.x * (blockDim.x / kLanes) + warp_index();
  if (task >= jobs.chunks) return;
  copy_job_to_shared(jobs, task, job);
  const u32 i = task - job.ahead;
  Chunk chunk{};
  if ((locate_together(job, i, chunk) && has_planes(chunk)) != planes) return;
  use(i, PanelRows(job.layout, job.tensor, job.first + i));
}

// Dynamic shared memory holds the tables, followed by one of these for each warp.
struct WarpSmem {
  Job job;
  PanelDecoding panels;
  Quad ring[WordReader::kRingQuads];
};

constexpr u32 shared_bytes(u32 warps) {
  return sizeof(bounded::DecodingTables) + warps * sizeof(WarpSmem);
}
static_assert(shared_bytes(kMostWarps) <= 96 << 10);

__global__ void __launch_bounds__(kMostWarps* kLanes, 2)
    decode_panels(const __grid_constant__ Jobs jobs) {
  extern __shared__ Quad shared[];
  auto* tables = reinterpret_cast<bounded::DecodingTables*>(shared);
  copy_to_shared(tables, &kTables, sizeof kTables);
  __syncthreads();
  WarpSmem& smem = reinterpret_cast<WarpSmem*>(tables + 1)[warp_index()];
  with_own_chunk(jobs, false, smem.job, [&](u32 i, const PanelRows& rows) {
    decode_or_fail(smem.job, i, rows,
                   PanelDecoder(smem.job.layout.encoding, tables->slots, &smem.panels), smem.ring);
  });
}

__global__ void __launch_bounds__(kPlaneWarps* kLanes)
    decode_panel_planes(const __grid_constant__ Jobs jobs) {
  __shared__ PlaneDecoding warp_smem[kPlaneWarps];
  __shared__ Quad rings[kPlaneWarps][WordReader::kRingQuads];
  __shared__ Job own_jobs[kPlaneWarps];
  Job& job = own_jobs[warp_index()];
  with_own_chunk(jobs, true, job, [&](u32 i, const PanelRows& rows) {
    decode_or_fail(job, i, rows, PlaneDecoder{warp_smem + warp_index()}, rings[warp_index()]);
  });
}

}  // namespace
}  // namespace widelane::warp

namespace widelane {

void launch_panels_decode(const Jobs& jobs, u32 /*chunk_bytes*/, Stream stream) {
  using namespace warp;
  // Two blocks fit on an SM. Their size is chosen so that the last wave fills the GPU as well as
  // the others do.
  const u32 per_resident_block = ceil_div<u32>(jobs.chunks, 2 * gpu::multiprocessors());
  const u32 warps =
      greater(ceil_div(per_resident_block, ceil_div(per_resident_block, kMostWarps)), kLeastWarps);
  cudaFuncSetAttribute(decode_panels, cudaFuncAttributeMaxDynamicSharedMemorySize,
                       shared_bytes(kMostWarps));
  gpu::launch(decode_panels, {ceil_div(jobs.chunks, warps), warps * kLanes, shared_bytes(warps)},
              stream, jobs);
  gpu::launch(decode_panel_planes, {ceil_div(jobs.chunks, kPlaneWarps), kPlaneWarps * kLanes},
              stream, jobs);
}

}  // namespace widelane
