// Decodes lossless 8-bit floats, with one block for each tile and one warp for each part. The chunk
// is staged in shared memory. One warp builds its table while the others verify its checksum. The
// kernel is bound by bank conflicts in that table.
#include "codec/launch.cuh"
#include "codec/lossless/float8_decoder.hpp"
#include "codec/lossless/staging.cuh"

namespace widelane::warp {
namespace {

extern __shared__ __align__(kLineBytes) Quad staged[];

__global__ void __launch_bounds__(lossless::kMostParts* kLanes, 3)
    decode_float8(const __grid_constant__ Jobs jobs, Stagger stagger) {
  __shared__ Float8DecodingTable table;
  const Job& job = copy_job_to_shared(jobs);
  if (is_left_to_other_version(job)) return;
  const u32 i = blockIdx.x - job.ahead;
  const Tile found = job.tile(i);
  const ByteRun tile{job.numbers_of(found), found.numbers()};
  assume_global(tile.data);
  stagger.delay_start();
  decode_staged(job, i, staged, kLanes, [&](const Chunk& chunk) {
    assume_shared(chunk.bytes);
    const Float8Decoder decoder(tile, chunk.bytes, chunk.bytes, chunk.length);
    const u32 part = warp_index();
    if (__syncthreads_and(part != 0 || decoder.prepare(table)) == 0) return false;
    return part >= tile.parts() || decoder.decode(table, part);
  });
}

}  // namespace
}  // namespace widelane::warp

namespace widelane {

void launch_float8_decode(const Jobs& jobs, u32 chunk_bytes, Stream stream) {
  using namespace warp;
  const u32 smem_bytes = lossless::staged_bytes(chunk_bytes);
  launch_with_smem<decode_float8>(jobs, lossless::warps_for(chunk_bytes) * kLanes, smem_bytes,
                                  stream, lossless::decode_stagger(jobs, chunk_bytes));
}

}  // namespace widelane
