// Encodes panels. One warp codes each tile into its scratch slot, keeping the last four rows in
// registers. It is bound by instruction issue. launch_chunk_packing() then compacts the chunks into
// the frame.
#include "codec/bounded/encoder.hpp"
#include "codec/launch.cuh"
#include "codec/lossless/scratch.hpp"
#include "codec/lossless/tile_coder.hpp"

namespace widelane::warp {
namespace {

using lossless::Scratch;

constexpr u32 kWarps = 4;

__device__ const bounded::EncodingTables kTables = bounded::make_encoding_tables();

// With more blocks on an SM, the rows that are kept in registers would spill. Pictures have the
// most numbers for each byte, so they get a specialised kernel, which needs fewer registers.
template <bool kOfPictures>
__global__ void __launch_bounds__(kWarps* kLanes, kOfPictures ? 6 : 5)
    encode_panels(const __grid_constant__ Jobs jobs) {
  __shared__ bounded::EncodingTables tables;
  __shared__ PanelEncoding warp_smem[kWarps];
  __shared__ Job own_jobs[kWarps];
  copy_to_shared(&tables, &kTables, sizeof tables);
  __syncthreads();
  const u32 task = blockIdx.x * kWarps + warp_index();
  if (task >= jobs.chunks) return;
  Job& job = own_jobs[warp_index()];
  copy_job_to_shared(jobs, task, job);
  const u32 i = task - job.ahead;
  const u32 length = encode_tile(PanelRows(job.layout, job.tensor, job.first + i, kOfPictures),
                                 PanelEncoder(job.layout, tables.codes, warp_smem + warp_index()),
                                 Scratch::slot(job.scratch, job.layout, i));
  if (is_leader()) Scratch::lengths(job.scratch, job.layout, job.count)[i] = length;
}

}  // namespace
}  // namespace widelane::warp

namespace widelane {

void launch_panels_encode(const Jobs& jobs, u32 /*chunk_bytes*/, Stream stream) {
  using namespace warp;
  const auto kernel = jobs.first.layout.is_picture() ? encode_panels<true> : encode_panels<false>;
  gpu::launch(kernel, {ceil_div(jobs.chunks, kWarps), kWarps * kLanes}, stream, jobs);
  launch_chunk_packing(jobs, stream);
}

}  // namespace widelane
