// Split-KV attention, as in flash-decoding. One block attends four queries over one head's page,
// and writes a partial result. A second kernel merges the partial results of each row of the batch.
// Raw pages are bound by memory, and `fixed` pages by instruction issue.
#include "attention/tiles.cuh"
#include "core/gpu.hpp"

namespace widelane::attention {
namespace {

using namespace fixed;

WL_DEVICE float read(const std::byte* vector, Number number, u32 i) {
  if (number == Number::kFloat32) return load<float>(vector + 4 * i);
  const auto bits = load<u16>(vector + 2 * i);
  return number == Number::kBFloat16 ? BFloat16::widen(bits) : Float16::widen(bits);
}

WL_DEVICE void write(std::byte* vector, Number number, u32 i, float value) {
  if (number == Number::kFloat32) return store(vector + 4 * i, isfinite(value) ? value : NAN);
  constexpr u16 kNan = 0x7FFF;
  store(vector + 2 * i, !isfinite(value)              ? kNan
                        : number == Number::kBFloat16 ? saturate<BFloat16>(value)
                                                      : saturate<Float16>(value));
}

WL_DEVICE std::byte* vector_of(const Vectors& all, u32 row, u32 head, u32 i) {
  return all.data + row * all.row + head * all.head + i * all.vector;
}

template <class Tile>
__global__ void __launch_bounds__(kThreads, Tile::kBlocks)
    attend_pages(const __grid_constant__ Pass pass) {
  extern __shared__ Quad chunk[];
  __shared__ Exchange smem;
  // Blocks that read the same page have consecutive indices, so they run together and share it in
  // L2.
  const u32 groups = ceil_div(pass.count, +kQueries);
  const u32 query = blockIdx.x % groups * kQueries + warp();
  const u32 head = blockIdx.x / groups % pass.heads;
  const PageEntry page = pass.pages[blockIdx.x / groups / pass.heads];
  const bool is_asked = query < pass.count;
  const auto tile_at = [&](u32 i) -> const std::byte* {
    const bool of_values = i >= pass.strips;
    const u32 index = (head + (of_values ? pass.heads - 1 : 0)) * pass.strips + i;
    return i == 2 * pass.strips ? nullptr : page.tiles + u64{index} * pass.tile_bytes;
  };
  Tile tile(pass, page, reinterpret_cast<std::byte*>(chunk));

  const std::byte* asked = vector_of(pass.queries, page.row, head, pass.first_query + query);
  Rows weights = {};
  for (u32 strip = 0; strip < pass.strips; ++strip) {
    Columns own;
    WL_UNROLL
    for (u32 k = 0; k < 2; ++k) {
      const u32 i = strip * kTileColumns + 2 * lane() + k;
      own[k] = is_asked && i < pass.channels ? pass.scale * read(asked, pass.queries.number, i) : 0;
    }
    tile.open(tile_at(strip), tile_at(strip + 1));
    tile.add_scores(own, smem, weights);
    __syncthreads();
  }

  float peak = -INFINITY, sum = 0;
  WL_UNROLL
  for (u32 i = 0; i < kLaneRows; ++i) {
    if (row_of(i) < page.first || row_of(i) >= page.last) weights[i] = -INFINITY;
    peak = fmaxf(peak, weights[i]);
  }
  peak = warp_max(peak);
  WL_UNROLL
  for (float& weight : weights) sum += weight = __expf(weight - peak);
  sum = warp_sum(sum);

  auto* partial = reinterpret_cast<float2*>(pass.partial(page.slot, head, query));
  for (u32 strip = 0; strip < pass.strips; ++strip) {
    Columns total;
    tile.open(tile_at(pass.strips + strip), tile_at(pass.strips + strip + 1));
    tile.weigh(weights, smem, total);
    if (is_asked) partial[strip * kLanes + lane()] = {total[0], total[1]};
    __syncthreads();
  }
  if (is_asked && lane() == 0) partial[pass.strips * kLanes] = {peak, sum};
}

// The merge has one block for each strip of each query. Its warps divide the pages between them.
constexpr u32 kMergingWarps = 8;

__global__ void __launch_bounds__(kMergingWarps* kLanes)
    merge_pages(const __grid_constant__ Pass pass) {
  __shared__ float3 parts[kMergingWarps][kLanes];
  const u32 query = blockIdx.x % pass.count, head = blockIdx.x / pass.count % pass.heads;
  const u32 row = blockIdx.x / pass.count / pass.heads, strip = blockIdx.y;
  const u32 first = pass.row_slots[row], last = pass.row_slots[row + 1];
  const auto pair_of = [&](u32 slot, u32 i) {
    return load<float2>(pass.partial(slot, head, query) + 2 * i);
  };
  float peak = -INFINITY;
  for (u32 slot = first + lane(); slot < last; slot += kLanes)
    peak = fmaxf(peak, pair_of(slot, pass.strips * kLanes).x);
  peak = warp_max(peak);
  float3 sums{};
#pragma unroll 4
  for (u32 slot = first + warp(); slot < last; slot += kMergingWarps) {
    const float2 state = pair_of(slot, pass.strips * kLanes);
    const float2 outputs = pair_of(slot, strip * kLanes + lane());
    const float weight = expf(state.x - peak);
    sums = {sums.x + weight * outputs.x, sums.y + weight * outputs.y, sums.z + weight * state.y};
  }
  parts[warp()][lane()] = sums;
  __syncthreads();
  if (threadIdx.x >= kTileColumns) return;
  float value = 0, total = 0;
  for (const auto& part : parts) {
    value += threadIdx.x % 2 == 0 ? part[threadIdx.x / 2].x : part[threadIdx.x / 2].y;
    total += part[0].z;
  }
  const u32 i = strip * kTileColumns + threadIdx.x, own = pass.first_query + query;
  if (i < pass.channels) {
    write(vector_of(pass.outputs, row, head, own), pass.outputs.number, i,
          first == last ? 0 : value / total);
  }
  if (i == 0)
    pass.log_sum_exps[(u64{row} * pass.heads + head) * pass.each + own] = peak + logf(total);
}

// fill_page has one block for this many rows of a tile. It zeroes the columns past the last
// channel.
constexpr u32 kFilledRows = 4;

template <class Bits>
__global__ void fill_page(const __grid_constant__ Filling filling) {
  const u32 tile = blockIdx.y, token = blockIdx.x * kFilledRows + threadIdx.y;
  if (token >= filling.count) return;
  const u32 head = tile / filling.strips;
  const u32 i = tile % filling.strips * kTileColumns + threadIdx.x;
  const std::byte* from =
      vector_of(filling.tokens[head / filling.heads], 0, head % filling.heads, token);
  const u64 to = (u64{tile} * kPageTokens + filling.first + token) * kTileColumns + threadIdx.x;
  store(filling.tiles + to * sizeof(Bits),
        i < filling.channels ? load<Bits>(from + i * sizeof(Bits)) : Bits{});
}

template <class Float>
auto kernel_for(u32 bits) {
  if (bits == 0) return attend_pages<RawTile<Float>>;
  if constexpr (std::is_same_v<Float, Float32>) {
    return attend_pages<FixedTile<Float, AnyCodes<Float32>>>;
  } else {
    return bits == 4 ? attend_pages<FixedTile<Float, FourBitCodes>>
                     : attend_pages<FixedTile<Float, AnyCodes<Float16>>>;
  }
}

cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

}  // namespace

void launch_attention(const Pass& pass, u32 pages, Stream stream) {
  constexpr u32 kLargestChunk = 36 << 10;
  // AnyCodes reads a little past the last run.
  const u32 shared = pass.bits == 0 ? 0 : pass.tile_bytes + sizeof(Quad);
  with_float(pass.number, [&]<class Float>(Float) {
    const auto kernel = kernel_for<Float>(pass.bits);
    if (pass.bits == 8)
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kLargestChunk);
    kernel<<<pages * pass.heads * ceil_div(pass.count, kQueries), kThreads, shared,
             native(stream)>>>(pass);
  });
  gpu::check_launch();
}

void launch_merge(const Pass& pass, Stream stream) {
  const dim3 blocks(pass.rows * pass.heads * pass.count, pass.strips);
  merge_pages<<<blocks, kMergingWarps * kLanes, 0, native(stream)>>>(pass);
  gpu::check_launch();
}

void launch_filling(const Filling& filling, Stream stream) {
  const auto kernel =
      filling.tokens[0].number == Number::kFloat32 ? fill_page<u32> : fill_page<u16>;
  const dim3 blocks(ceil_div(filling.count, kFilledRows), 2 * filling.heads * filling.strips);
  kernel<<<blocks, dim3(kTileColumns, kFilledRows), 0, native(stream)>>>(filling);
  gpu::check_launch();
}

}  // namespace widelane::attention
