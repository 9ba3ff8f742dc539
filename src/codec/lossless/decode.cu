// A warp for each tile, with the tables and a ring of words for each warp in shared memory. Bound
// by instruction issue once an SM has about 20 warps, and by the latency of one state's steps below
// that.
#include "codec/lossless/warp_decoder.cuh"

namespace widelane::warp {
namespace {

constexpr u32 kRingBytes = WordReader::kRingQuads * sizeof(Quad);
constexpr u32 kLeastWarps = 4;

__device__ const lossless::DecodingTables kTables = lossless::make_decoding_tables();

// Floats share their tables; each warp builds its own for a plane. The rings come first.
template <Number kNumber>
struct Room {
  static constexpr bool kPlanes = kNumber == Number::kOpaque;
  static constexpr u32 kMostWarps = kPlanes ? 8 : kNumber == Number::kFloat64 ? 16 : 32;

  static constexpr u32 bytes(u32 warps) {
    return warps * kRingBytes +
           (kPlanes ? warps * sizeof(PlaneDecoding) : sizeof(lossless::DecodingTables));
  }
  static_assert(kMostWarps * kRingBytes + sizeof(lossless::DecodingTables) <= 99 << 10);
};

template <class Decoder>
WL_DEVICE void decode_own_tile(const Jobs& jobs, const Decoder& decoder, Quad* ring) {
  const u32 task = blockIdx.x * (blockDim.x / kLanes) + warp_index();
  if (task >= jobs.chunks) return;
  const Job& job = jobs.owner_of(task);
  const u32 i = task - job.ahead;
  const Tile tile = job.tile(i);
  decode_or_fail(job, i, TileRows{job.numbers_of(tile), tile, job.layout.number_bytes}, decoder,
                 ring);
}

template <Number kNumber>
__global__ void __launch_bounds__(Room<kNumber>::kMostWarps* kLanes)
    decode_tiles(const __grid_constant__ Jobs jobs) {
  extern __shared__ Quad shared[];
  const u32 warp = warp_index();
  Quad* ring = shared + warp * WordReader::kRingQuads;
  Quad* tables = shared + blockDim.x / kLanes * WordReader::kRingQuads;
  if constexpr (Room<kNumber>::kPlanes) {
    decode_own_tile(jobs, PlaneDecoder{reinterpret_cast<PlaneDecoding*>(tables) + warp}, ring);
  } else {
    share_table(tables, &kTables, sizeof kTables);
    __syncthreads();
    decode_own_tile(jobs, FloatDecoder<kNumber>{reinterpret_cast<const u32*>(tables)}, ring);
  }
}

}  // namespace
}  // namespace widelane::warp

namespace widelane {

void launch_lossless_decode(const Jobs& jobs, cudaStream_t stream) {
  using namespace warp;
  lossless::with_number(jobs.first.layout.number, [&]<Number kNumber>() {
    // Blocks of equal size, so that the last round fills the SMs as the others do.
    constexpr u32 kMostWarps = Room<kNumber>::kMostWarps;
    const u32 for_each_sm = ceil_div<u32>(jobs.chunks, gpu::multiprocessors());
    const u32 warps =
        greater(ceil_div(for_each_sm, ceil_div(for_each_sm, kMostWarps)), kLeastWarps);
    cudaFuncSetAttribute(decode_tiles<kNumber>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                         Room<kNumber>::bytes(kMostWarps));
    decode_tiles<kNumber>
        <<<ceil_div(jobs.chunks, warps), warps * kLanes, Room<kNumber>::bytes(warps), stream>>>(
            jobs);
  });
}

}  // namespace widelane
