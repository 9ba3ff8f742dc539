// Encodes byte planes in two kernels. In the first, one warp codes each tile into its scratch slot;
// it is bound by instruction issue. The second compacts the chunks into the frame and computes
// their checksums; it is bound by memory.
#include "codec/launch.cuh"
#include "codec/lossless/scratch.hpp"
#include "codec/lossless/tile_coder.hpp"

namespace widelane::warp {
namespace {

using lossless::Scratch;

constexpr u32 kWarps = 4;
constexpr u32 kPackThreads = 256;
constexpr u32 kPackBlocks = 1024;

__global__ void __launch_bounds__(kWarps* kLanes, 8)
    encode_planes(const __grid_constant__ Jobs jobs) {
  __shared__ PlaneEncoding warp_smem[kWarps];
  const u32 task = blockIdx.x * kWarps + warp_index();
  if (task >= jobs.chunks) return;
  const Job& job = jobs.owner_of(task);
  const u32 i = task - job.ahead;
  const Tile tile = job.tile(i);
  const u32 length = encode_tile(TileRows{job.numbers_of(tile), tile, job.layout.number_bytes},
                                 PlaneEncoder{warp_smem + warp_index()},
                                 Scratch::slot(job.scratch, job.layout, i));
  if (is_leader()) Scratch::lengths(job.scratch, job.layout, job.count)[i] = length;
}

// Each block finds a chunk's offset by summing the lengths since its own previous chunk, so no
// separate prefix-sum kernel is needed.
__global__ void __launch_bounds__(kPackThreads) pack_chunks(const __grid_constant__ Jobs jobs) {
  u64 offset = 0;
  for (u32 task = blockIdx.x; task < jobs.chunks; task += gridDim.x) {
    const Job& job = jobs.owner_of(task);
    const u32 i = task - job.ahead;
    const u32* lengths = Scratch::lengths(job.scratch, job.layout, job.count);
    const bool same_job = i >= gridDim.x;
    u64 between = 0;
    for (u32 k = (same_job ? i - gridDim.x : 0) + threadIdx.x; k < i; k += kPackThreads)
      between += lengths[k];
    offset = (same_job ? offset : 0) + sum_over_block(between);
    const Chunk chunk = job.chunk_at(offset, lengths[i]);
    const u64 sum =
        copy_summing(chunk.bytes, Scratch::slot(job.scratch, job.layout, i), chunk.length);
    if (threadIdx.x == 0) publish_chunk(job, i, chunk, job.seal(sum, i, chunk.length));
  }
}

}  // namespace
}  // namespace widelane::warp

namespace widelane {

void launch_planes_encode(const Jobs& jobs, u32 /*chunk_bytes*/, Stream stream) {
  using namespace warp;
  gpu::launch(encode_planes, {ceil_div(jobs.chunks, kWarps), kWarps * kLanes}, stream, jobs);
  launch_chunk_packing(jobs, stream);
}

void launch_chunk_packing(const Jobs& jobs, Stream stream) {
  using namespace warp;
  gpu::launch(pack_chunks, {lesser(jobs.chunks, kPackBlocks), kPackThreads}, stream, jobs);
}

}  // namespace widelane
