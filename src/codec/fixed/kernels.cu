// The kernels of `fixed`, with one block for each tile. The chunk is built in, or staged in, shared
// memory, and moves to or from the frame in 16-byte accesses with a fused checksum. Both kernels
// are bound by instruction issue.
#include "codec/fixed/encoder.hpp"
#include "codec/launch.cuh"
#include "codec/sum.cuh"

namespace widelane::block {
namespace {

__device__ const fixed::Tables kTables = fixed::make_tables();

// Dynamic shared memory holds the chunk and then a table, so get_codes() can safely read past the
// chunk.
extern __shared__ __align__(kLineBytes) Quad shared[];

/// Prefetches the whole tile into L2, because the first pass computes too little to hide the
/// latency of DRAM.
template <u32 kNumberBytes>
WL_DEVICE void prefetch_tile(const std::byte* numbers, const Tile& tile) {
  const u32 offset = threadIdx.x % kNumberBytes * kTileColumns;
  if (offset >= tile.columns * kNumberBytes) return;
#pragma unroll 1
  for (u32 row = threadIdx.x / kNumberBytes; row < tile.rows; row += blockDim.x / kNumberBytes)
    asm volatile(
        "prefetch.global.L2 [%0];" ::"l"(numbers + row * tile.stride * kNumberBytes + offset));
}

template <class Float>
__global__ void __launch_bounds__(kMostBlockThreads, 1)
    encode_fixed(const __grid_constant__ Jobs jobs) {
  __shared__ FixedEncoding smem;
  const Job& job = copy_job_to_shared(jobs);
  const u32 i = blockIdx.x - job.ahead;
  const u32 bits = job.layout.bits;
  const Tile tile = job.tile(i);
  auto* staged = reinterpret_cast<std::byte*>(shared);
  prefetch_tile<sizeof(typename Float::Bits)>(job.numbers_of(tile), tile);
  auto* nearest = reinterpret_cast<u32*>(staged + job.layout.chunk_bytes);
  start_copy_to_shared(nearest, kTables.nearest + fixed::nearest_start(bits),
                       fixed::nearest_size(bits) * sizeof(u32));
  __pipeline_commit();  // The first sync_block() waits for this copy.
  encode_fixed_tile<Float>(job.layout, tile, job.numbers_of(tile), nearest, staged, smem);
  __syncthreads();
  const Chunk chunk = spaced_chunk(job, i);
  const u64 sum = copy_summing(chunk.bytes, staged, chunk.length);
  if (threadIdx.x == 0) publish_chunk(job, i, chunk, job.seal(sum, i, chunk.length));
  signal_host(job, true);
}

template <class Float>
WL_DEVICE void decode_chunk(const Job& job, u32 i) {
  const u32 bits = job.layout.bits;
  const u32 staged_quads = (kLineBytes + job.layout.chunk_bytes) / sizeof(Quad);
  auto* levels = reinterpret_cast<float*>(shared + staged_quads);
  start_copy_to_shared(levels, kTables.levels + fixed::levels_start(bits),
                       fixed::levels_size(bits) * sizeof(float));
  decode_staged(job, i, shared, blockDim.x, [&](const Chunk& chunk) {
    const Tile tile = job.tile(i);
    __builtin_assume(__isShared(chunk.bytes));
    decode_fixed_tile<Float>(job.layout, tile, chunk.bytes, levels, job.numbers_of(tile));
    return true;
  });
}

// The launch bound caps the registers so that five blocks of the smallest size fit on an SM.
template <class Float>
__global__ void __launch_bounds__(5 * kLeastBlockThreads, 1)
    decode_fixed(const __grid_constant__ Jobs jobs) {
  const Job& job = copy_job_to_shared(jobs);
  decode_chunk<Float>(job, blockIdx.x - job.ahead);
}

template <class Float>
__global__ void __launch_bounds__(kSumThreads, 2) sum_fixed(const __grid_constant__ FrameSum sum) {
  decode_and_sum<Float>(sum, [](const Job& job) { decode_chunk<Float>(job, blockIdx.x); });
}

u32 decoding_smem_bytes(const Layout& layout, u32 chunk_bytes) {
  return kLineBytes + chunk_bytes + fixed::levels_size(layout.bits) * sizeof(float);
}

// Where there are too few tiles to fill the GPU, larger blocks finish each one sooner.
u32 threads_for(const Jobs& jobs) {
  const u32 for_each_sm = ceil_div<u32>(jobs.chunks, gpu::multiprocessors());
  return for_each_sm <= 2 ? kMostBlockThreads / for_each_sm : kLeastBlockThreads;
}

}  // namespace
}  // namespace widelane::block

namespace widelane {

void launch_fixed_encode(const Jobs& jobs, u32 chunk_bytes, Stream stream) {
  using namespace block;
  const Layout& layout = jobs.first.layout;
  const u32 bytes = kLineBytes + chunk_bytes + fixed::nearest_size(layout.bits) * sizeof(u32);
  fixed::with_float(layout.number, [&]<class Float>(Float) {
    launch_with_smem<encode_fixed<Float>>(jobs, threads_for(jobs), bytes, stream);
  });
}

void launch_fixed_decode(const Jobs& jobs, u32 chunk_bytes, Stream stream) {
  using namespace block;
  const Layout& layout = jobs.first.layout;
  const u32 bytes = decoding_smem_bytes(layout, chunk_bytes);
  fixed::with_float(layout.number, [&]<class Float>(Float) {
    launch_with_smem<decode_fixed<Float>>(jobs, threads_for(jobs), bytes, stream);
  });
}

void launch_fixed_sum(const FrameSum& sum, Stream stream) {
  using namespace block;
  const u32 bytes = decoding_smem_bytes(sum.layout, sum.layout.chunk_bytes);
  fixed::with_float(sum.layout.number,
                    [&]<class Float>(Float) { launch_sum<sum_fixed<Float>>(sum, bytes, stream); });
}

}  // namespace widelane
