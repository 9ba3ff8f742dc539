// A block for each tile. The chunk is built in, or read into, shared memory, and crosses to the
// frame in whole quads with its checksum. Bound by instruction issue.
#include "codec/fixed/encoder.hpp"
#include "codec/launch.cuh"

namespace widelane::block {
namespace {

__device__ const fixed::Tables kTables = fixed::make_tables();

// Shared memory holds the chunk and then a table, into which get_codes() may read.
extern __shared__ Quad shared[];

// The first pass does too little with a row to hide the wait for the next.
WL_DEVICE void prefetch_tile(const Job& job, const Tile& tile) {
  const u32 size = job.layout.number_bytes;
  for (u32 row = threadIdx.x; row < tile.rows; row += kTeamThreads) {
    for (u32 at = 0; at < tile.columns_in(row) * size; at += 64) {
      asm volatile(
          "prefetch.global.L2 [%0];" ::"l"(job.numbers_of(tile) + row * tile.stride * size + at));
    }
  }
}

template <class Float>
__global__ void __launch_bounds__(kTeamThreads, 4) encode_fixed(const __grid_constant__ Jobs jobs) {
  __shared__ FixedEncoding room;
  const Job& job = jobs.owner_of(blockIdx.x);
  const u32 i = blockIdx.x - job.ahead;
  const u32 bits = job.layout.bits;
  const Tile tile = job.tile(i);
  auto* staged = reinterpret_cast<std::byte*>(shared);
  prefetch_tile(job, tile);
  auto* nearest = reinterpret_cast<u32*>(staged + job.layout.chunk_bytes);
  share_table(nearest, kTables.nearest + fixed::nearest_start(bits),
              fixed::nearest_size(bits) * sizeof(u32));
  encode_fixed_tile<Float>(job.layout, tile, job.numbers_of(tile), nearest, staged, room);
  __syncthreads();
  const Chunk chunk = spaced_chunk(job, i);
  const u64 sum = copy_summing<kTeamThreads>(chunk.bytes, staged, chunk.length);
  if (threadIdx.x == 0) publish_chunk(job, i, chunk, job.seal(sum, i, chunk.length));
  sign_off(job, true);
}

template <class Float>
__global__ void __launch_bounds__(kTeamThreads, 5) decode_fixed(const __grid_constant__ Jobs jobs) {
  const Job& job = jobs.owner_of(blockIdx.x);
  const u32 i = blockIdx.x - job.ahead;
  const u32 bits = job.layout.bits;
  auto* staged = reinterpret_cast<std::byte*>(shared);
  auto* levels = reinterpret_cast<float*>(staged + job.layout.chunk_bytes);
  share_table(levels, kTables.levels + fixed::levels_start(bits),
              fixed::levels_size(bits) * sizeof(float));
  const Status status = read_chunk(job, i, [&](const Chunk& chunk) {
    return copy_summing<kTeamThreads>(staged, chunk.bytes, chunk.length);
  });
  if (status == Status::kOk) {
    const Tile tile = job.tile(i);
    decode_fixed_tile<Float>(job.layout, tile, staged, levels, job.numbers_of(tile));
  } else {
    fail_chunk(job, i, status, threadIdx.x, kTeamThreads);
  }
  sign_off(job, status != Status::kOk);
}

}  // namespace
}  // namespace widelane::block

namespace widelane {

void launch_fixed(const Jobs& jobs, u32 chunk_bytes, Direction direction, cudaStream_t stream) {
  using namespace block;
  constexpr u32 kMostShared = 48 << 10;     // The largest chunk with the largest table.
  constexpr u32 kGrantedShared = 40 << 10;  // What a kernel may use without asking.
  const bool encode = direction == Direction::kEncode;
  const u32 bits = jobs.first.layout.bits;
  const u32 bytes =
      chunk_bytes + sizeof(u32) * (encode ? fixed::nearest_size(bits) : fixed::levels_size(bits));
  fixed::with_float(jobs.first.layout.number, [&]<class Float>(Float) {
    const auto kernel = encode ? encode_fixed<Float> : decode_fixed<Float>;
    if (bytes > kGrantedShared)
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMostShared);
    kernel<<<jobs.chunks, kTeamThreads, bytes, stream>>>(jobs);
  });
}

}  // namespace widelane
