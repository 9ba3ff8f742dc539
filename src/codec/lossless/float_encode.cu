// Encodes lossless floats, with one block for each tile and one warp for each part. The warps
// gather the tile's statistics, write their bitstreams to separate regions of shared memory, and
// concatenate them there. The chunk is then copied straight to its offset in the frame, which a
// decoupled look-back provides. The kernel is bound by instruction issue.
#include "codec/lossless/concatenate.cuh"
#include "codec/lossless/float_encoder.hpp"
#include "codec/lossless/plain_tile.hpp"
#include "codec/lossless/stagger.cuh"

namespace widelane::warp {
namespace {

template <Number kNumber>
__device__ const lossless::EncodingTables kTables = lossless::make_encoding_tables<kNumber>();

// This buffer is used three times: for each warp's numbers, then for its bitstreams, and then for
// the finished chunk.
extern __shared__ __align__(kLineBytes) Quad staged[];

struct alignas(16) Totals {
  u32 samples[2][3][kLanes];
  u32 bits_seen[2][4];  // TileStats::ones and zeros, for the sample and for the full scan.
  Concatenation chunk;
};

// Encodes a tile with the whole block, and leaves the chunk in `staged`.
template <Number kNumber>
class TileEncoder {
 public:
  WL_DEVICE TileEncoder(const TileRows& tile, Totals& totals)
      : found_(tile), index_(warp_index()), totals_(totals) {}

  /// Calls `announce` with the chunk's length as soon as that is known, and returns it.
  template <class Announce>
  WL_DEVICE u32 encode(const lossless::EncodingTables& tables, Announce announce) const {
    if (tile().stored_bytes() <= sizeof(Quad)) return store_tile(announce);
    fetch_part();
    const Stats stats = gather_stats();
    if (stats.is_constant()) {
      if (threadIdx.x == 0)
        staged[0] = {0, 0, static_cast<u32>(stats.ones), static_cast<u32>(stats.ones >> 32)};
      return announce(sizeof(Quad));
    }
    FloatModel<kNumber> model = stats.choose_model();
    if (index_ == 0) totals_.chunk.model[lane_index()] = model.shapes;
    const auto refetch = [&] {
      fetch_part();
      return fetched();
    };
    BitstreamWriter bitstreams(warp_smem());
    u32 bits = 0;
    if (index_ < parts_in<kNumber>(tile()))
      bits = FloatEncoder<kNumber>(tables, model).encode(fetched(), bitstreams, refetch);
    const u32 parts = parts_in<kNumber>(tile());
    const BitOffsets offsets = totals_.chunk.locate(bits, index_, parts, model.head);
    const u32 length = model.head.chunk_bytes(parts, offsets.all);
    if (length >= tile().stored_bytes()) return store_tile(announce);
    announce(length);
    totals_.chunk.describe(model.head, offsets.all, length);
    totals_.chunk.join(staged, bitstreams, bits, offsets.before, index_,
                       [&] { return parts_in<kNumber>(tile()); });
    return totals_.chunk.length;
  }

 private:
  using Stats = TileStats<kNumber>;

  WL_DEVICE static std::byte* chunk() { return reinterpret_cast<std::byte*>(staged); }
  [[nodiscard]] WL_DEVICE TileRows tile() const {
    assume_global(found_.numbers);
    return {found_.numbers, found_.tile, FloatFormat<kNumber>::kBytes};
  }
  [[nodiscard]] WL_DEVICE TileRows part() const { return part_of<kNumber>(tile(), index_); }

  [[nodiscard]] WL_DEVICE std::byte* warp_smem() const {
    return chunk() + index_ * BitstreamWriter::kBytes;
  }
  [[nodiscard]] WL_DEVICE TileRows fetched() const {
    TileRows rows = part();
    rows.numbers = warp_smem() + BitstreamWriter::kNumbersAt;
    rows.tile.stride = kTileColumns;
    return rows;
  }

  // Copies this warp's part to shared memory. It also completes this thread's asynchronous copies
  // of the tables.
  WL_DEVICE void fetch_part() const {
    constexpr u32 kRowQuads = kTileColumns * FloatFormat<kNumber>::kBytes / sizeof(Quad);
    constexpr u32 kRowsAtOnce = kLanes / kRowQuads;
    const TileRows from = part();
    const TileRows to = fetched();
    __syncwarp();
    if (from.tile.last_columns == kTileColumns &&
        can_access(from.numbers, from.pitch(), sizeof(Quad))) {
      const u32 first = lane_index() / kRowQuads;
      const std::byte* at = from.row(first) + lane_index() % kRowQuads * sizeof(Quad);
      WL_UNROLL
      for (u32 row = 0; row < FloatFormat<kNumber>::kPartRows; row += kRowsAtOnce) {
        if (first + row < from.tile.rows)
          __pipeline_memcpy_async(to.row(row) + lane_index() * sizeof(Quad), at, sizeof(Quad));
        at += kRowsAtOnce * from.pitch();
      }
    } else {
#pragma unroll 4
      for (u32 row = 0; row < from.tile.rows; ++row) {
        FloatRow<kNumber>::read(from.row(row), from.tile.columns_in(row), false)
            .write(to.row(row), kTileColumns, true);
      }
    }
    finish_copy_to_shared();
    __syncwarp();
  }

  template <class Announce>
  WL_DEVICE u32 store_tile(Announce announce) const {
    const u32 row_bytes = tile().tile.columns * tile().number_bytes;
    write_stored(part(), chunk() + index_ * FloatFormat<kNumber>::kPartRows * row_bytes);
    const u32 at = tile().count() * tile().number_bytes + threadIdx.x;
    if (at < tile().stored_bytes()) chunk()[at] = std::byte{0};
    return announce(tile().stored_bytes());
  }

  WL_DEVICE static void merge_bits(Stats& stats, u32 (&all)[4]) {
    const u64 own = lane_index() < 2 ? stats.ones : stats.zeros;
    if (lane_index() < 4)
      atomicOr(&all[lane_index()], static_cast<u32>(own >> lane_index() % 2 * 32));
    __syncthreads();
    stats.ones = load<u64>(all);
    stats.zeros = load<u64>(all + 2);
  }

  // Merges the statistics of all parts. Its barrier also makes the tables visible to every thread.
  [[nodiscard]] WL_DEVICE Stats gather_stats() const {
    Stats stats{};
    stats.sample(fetched(), tile().tile.rows);
    WL_UNROLL
    for (u32 side = 0; side < 2; ++side) {
      atomicAdd(&totals_.samples[side][0][lane_index()], stats.columns[side].counts);
      atomicAdd(&totals_.samples[side][1][lane_index()], stats.columns[side].sum);
      atomicAdd(&totals_.samples[side][2][lane_index()], stats.columns[side].squares);
    }
    merge_bits(stats, totals_.bits_seen[0]);
    if (stats.needs_full_scan()) {
      stats.scan_all(fetched());
      merge_bits(stats, totals_.bits_seen[1]);
    }
    WL_UNROLL
    for (u32 side = 0; side < 2; ++side) {
      const auto& sums = totals_.samples[side];
      stats.columns[side] = {sums[0][lane_index()], sums[1][lane_index()], sums[2][lane_index()]};
    }
    return stats;
  }

  const TileRows& found_;  // This refers to shared memory, which saves registers.
  u32 index_;
  Totals& totals_;
};

template <Number kNumber, bool kLone>
__global__ void __launch_bounds__(lossless::kMostParts* kLanes, 3)
    encode_floats(const __grid_constant__ Jobs jobs, Epoch epoch, Stagger stagger) {
  __shared__ lossless::EncodingTables tables;
  __shared__ Totals totals;
  __shared__ TileRows found;
  const Job& job = find_job<kLone>(jobs, &tables, &kTables<kNumber>, sizeof tables);
  if (threadIdx.x == 0) {
    const Tile tile = job.tile(blockIdx.x - job.ahead);
    found = {job.numbers_of(tile), tile, 0};
  }
  if (threadIdx.x < sizeof totals / sizeof(Quad))
    reinterpret_cast<Quad*>(&totals)[threadIdx.x] = {};
  __syncthreads();
  stagger.delay_start();
  const u32 length = TileEncoder<kNumber>(found, totals).encode(tables, [&](u32 known) {
    if (threadIdx.x == 0) DecoupledLookback(job, epoch).announce(blockIdx.x - job.ahead, known);
    return known;
  });
  finish_copy_to_shared();  // A tile too small to be coded has not yet waited for the tables.
  append_chunk(job, epoch, staged, length);
}

__global__ void clear_lookback(const __grid_constant__ Jobs jobs) {
  const u32 task = blockIdx.x * blockDim.x + threadIdx.x;
  if (task >= jobs.chunks) return;
  const Job& job = jobs.owner_of(task);
  DecoupledLookback(job, {}).clear(task - job.ahead);
}

}  // namespace
}  // namespace widelane::warp

namespace widelane {

Epoch begin_lookback(const Jobs& jobs, Stream stream) {
  // Every replay of a graph has the same epoch, so there the scratch has to be cleared.
  if (gpu::is_capturing(stream))
    gpu::launch(warp::clear_lookback, {ceil_div(jobs.chunks, 256U), 256}, stream, jobs);
  return Epoch::fresh();
}

void launch_floats_encode(const Jobs& jobs, u32 chunk_bytes, Stream stream) {
  using namespace warp;
  const u32 warps = lossless::warps_for(chunk_bytes);
  const u32 smem_bytes = warps * BitstreamWriter::kBytes;
  const Epoch epoch = begin_lookback(jobs, stream);
  const Stagger stagger = Stagger::of(jobs, smem_bytes, chunk_bytes / 4 * 3);
  lossless::with_float(jobs.first.layout.number, [&]<Number kNumber>() {
    if (jobs.count == 1) {
      launch_with_smem<encode_floats<kNumber, true>>(jobs, warps * kLanes, smem_bytes, stream,
                                                     epoch, stagger);
    } else {
      launch_with_smem<encode_floats<kNumber, false>>(jobs, warps * kLanes, smem_bytes, stream,
                                                      epoch, stagger);
    }
  });
}

}  // namespace widelane
