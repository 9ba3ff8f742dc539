// A block for each tile of floats, and a warp for each part. The chunk is fetched into shared
// memory all at once, and summed and decoded there. Bound by memory, and close behind by the
// banks of shared memory.
#include "codec/launch.cuh"
#include "codec/lossless/float_decoder.hpp"
#include "codec/lossless/stagger.cuh"

namespace widelane::warp {
namespace {

template <Number kNumber>
__device__ const lossless::DecodingTables<kNumber> kTables =
    lossless::make_decoding_tables<kNumber>();

extern __shared__ __align__(kLineBytes) Quad staged[];

template <Number kNumber>
__global__ void __launch_bounds__(lossless::kMostParts* kLanes, 4)
    decode_floats(const __grid_constant__ Jobs jobs, Stagger stagger) {
  __shared__ lossless::DecodingTables<kNumber> tables;
  const Job& job = share_job(jobs, &tables, &kTables<kNumber>, sizeof tables);
  const u32 i = blockIdx.x - job.ahead;
  __shared__ Tile found;
  if (threadIdx.x == kLanes) found = job.tile(i);
  stagger.await_turn();
  Chunk chunk{};
  Status status = stage_chunk(job, i, staged, chunk);
  if (status == Status::kOk) {
    const TileRows rows{job.numbers_of(found), found, FloatFormat<kNumber>::kBytes};
    assume_global(rows.numbers);
    const u32 part = warp_index();
    assume_shared(chunk.bytes);
    const FloatDecoder<kNumber> decoder(tables, chunk.bytes, chunk.bytes, chunk.length);
    const bool sound = part >= greater(parts_in<kNumber>(rows), 1U) || decoder.decode(rows, part);
    if (__syncthreads_and(sound) == 0) status = Status::kBadChunk;
  }
  if (status != Status::kOk) fail_chunk(job, i, status, threadIdx.x, blockDim.x);
  sign_off(job, status != Status::kOk);
}

}  // namespace
}  // namespace widelane::warp

namespace widelane {

void launch_floats_decode(const Jobs& jobs, u32 chunk_bytes, cudaStream_t stream) {
  using namespace warp;
  lossless::with_float(jobs.first.layout.number, [&]<Number kNumber>() {
    const u32 room = kLineBytes + chunk_bytes + lossless::kOverrunBytes;
    launch_with_room<decode_floats<kNumber>>(jobs, lossless::warps_for(chunk_bytes) * kLanes, room,
                                             stream, Stagger::of(jobs, room, chunk_bytes / 3 * 2));
  });
}

}  // namespace widelane
