// Decodes lossless floats, with one block for each tile and one warp for each part. The whole chunk
// is staged in shared memory, where it is checksummed and decoded. The kernel is bound by memory
// bandwidth, and nearly as much by shared-memory bank throughput.
#include "codec/launch.cuh"
#include "codec/lossless/float_decoder.hpp"
#include "codec/lossless/staging.cuh"
#include "codec/sum.cuh"

namespace widelane::warp {
namespace {

template <Number kNumber>
__device__ const lossless::DecodingTables<kNumber> kTables =
    lossless::make_decoding_tables<kNumber>();

extern __shared__ __align__(kLineBytes) Quad staged[];

// `tile` is in shared memory, and is not read before decode_staged()'s first barrier.
template <Number kNumber>
WL_DEVICE void decode_chunk(const Job& job, u32 i, const Tile& tile,
                            const lossless::DecodingTables<kNumber>& tables) {
  const u32 parts = ceil_div(job.layout.tiling.band_rows, FloatFormat<kNumber>::kPartRows);
  decode_staged(job, i, staged, parts * kLanes, [&](const Chunk& chunk) {
    const TileRows rows{job.numbers_of(tile), tile, FloatFormat<kNumber>::kBytes};
    assume_global(rows.numbers);
    const u32 part = warp_index();
    assume_shared(chunk.bytes);
    const FloatDecoder<kNumber> decoder(tables, chunk.bytes, chunk.bytes, chunk.length);
    return part >= greater(parts_in<kNumber>(rows), 1U) || decoder.decode(rows, part);
  });
}

template <Number kNumber, bool kLone>
__global__ void __launch_bounds__(lossless::kMostParts* kLanes, 4)
    decode_floats(const __grid_constant__ Jobs jobs, Stagger stagger) {
  __shared__ lossless::DecodingTables<kNumber> tables;
  const Job& job = find_job<kLone>(jobs, &tables, &kTables<kNumber>, sizeof tables);
  const u32 i = blockIdx.x - job.ahead;
  __shared__ Tile found;
  if (threadIdx.x == kLanes) found = job.tile(i);
  stagger.delay_start();
  decode_chunk<kNumber>(job, i, found, tables);
}

template <Number kNumber, class Float>
__global__ void __launch_bounds__(kSumThreads, 2) sum_floats(const __grid_constant__ FrameSum sum) {
  static_assert(kSumThreads == lossless::kMostParts * kLanes);
  __shared__ lossless::DecodingTables<kNumber> tables;
  __shared__ Tile found;
  start_copy_to_shared(&tables, &kTables<kNumber>, sizeof tables);
  if (threadIdx.x == kLanes) found = sum.layout.tiling.tile(blockIdx.x);
  decode_and_sum<Float>(
      sum, [](const Job& job) { decode_chunk<kNumber>(job, blockIdx.x, found, tables); });
}

}  // namespace
}  // namespace widelane::warp

namespace widelane {

void launch_floats_decode(const Jobs& jobs, u32 chunk_bytes, Stream stream) {
  using namespace warp;
  const u32 smem_bytes = lossless::staged_bytes(chunk_bytes);
  const Stagger stagger = lossless::decode_stagger(jobs, chunk_bytes);
  // If every block has an SM to itself, extra warps are free, and they compute the checksum.
  const u32 warps = stagger.blocks == 0 ? lossless::kMostParts : lossless::warps_for(chunk_bytes);
  lossless::with_float(jobs.first.layout.number, [&]<Number kNumber>() {
    if (jobs.count == 1) {
      launch_with_smem<decode_floats<kNumber, true>>(jobs, warps * kLanes, smem_bytes, stream,
                                                     stagger);
    } else {
      launch_with_smem<decode_floats<kNumber, false>>(jobs, warps * kLanes, smem_bytes, stream,
                                                      stagger);
    }
  });
}

void launch_floats_sum(const FrameSum& sum, Stream stream) {
  using namespace warp;
  const u32 bytes = lossless::staged_bytes(sum.layout.chunk_bytes);
  if (sum.layout.number == Number::kBFloat16) {
    launch_sum<sum_floats<Number::kBFloat16, fixed::BFloat16>>(sum, bytes, stream);
  } else if (sum.layout.number == Number::kFloat16) {
    launch_sum<sum_floats<Number::kFloat16, fixed::Float16>>(sum, bytes, stream);
  } else {
    launch_sum<sum_floats<Number::kFloat32, fixed::Float32>>(sum, bytes, stream);
  }
}

}  // namespace widelane
