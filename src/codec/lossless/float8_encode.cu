// Encodes lossless 8-bit floats, with one block for each tile and one warp for each part. The warps
// count a sample of the bytes, one of them fits the code, and all then write and concatenate their
// bitstreams in shared memory. The kernel is bound by instruction issue.
#include "codec/lossless/concatenate.cuh"
#include "codec/lossless/float8_encoder.hpp"
#include "codec/lossless/plain_tile.hpp"
#include "codec/lossless/stagger.cuh"

namespace widelane::warp {
namespace {

// This buffer holds each warp's bytes, then its bitstreams, and then the finished chunk.
extern __shared__ __align__(kLineBytes) Quad staged[];

struct Workspace {
  ByteRun tile;
  u32 counts[float8::kValues];
  Float8EncodingTable table;
  Concatenation chunk;
};

// Encodes a tile with the whole block, and leaves the chunk in `staged`.
class TileEncoder {
 public:
  WL_DEVICE explicit TileEncoder(Workspace& workspace) : shared_(workspace), index_(warp_index()) {}

  /// Calls `announce` with the chunk's length as soon as that is known, and returns it.
  template <class Announce>
  WL_DEVICE u32 encode(Announce announce) const {
    if (stored_bytes() <= sizeof(Quad)) return store_tile(announce);
    count_bytes(fetch_part(), index_, tile().size, shared_.counts);
    __syncthreads();
    const u32 first = load<u8>(chunk() + BitstreamWriter::kNumbersAt);
    if (has_counted_only(first, shared_.counts) &&
        __syncthreads_and(holds_only(first, fetched()))) {
      if (threadIdx.x == 0) staged[0] = {0, 0, first, 0};
      return announce(sizeof(Quad));
    }
    if (index_ == 0) {
      const Float8Code code = Float8Code::fit(shared_.counts);
      shared_.chunk.model[lane_index()] = code.lengths();
      shared_.table.build(code);
    }
    __syncthreads();
    BitstreamWriter bitstreams(warp_smem());
    u32 bits = 0;
    if (index_ < tile().parts())
      bits =
          Float8Encoder(shared_.table).encode(fetched(), bitstreams, [&] { return fetch_part(); });
    lossless::FloatHead head{lossless::FloatMode::kDense, 0, 0, 0, 0};
    const BitOffsets offsets = shared_.chunk.locate(bits, index_, tile().parts(), head);
    const u32 length = head.chunk_bytes(tile().parts(), offsets.all);
    if (length >= stored_bytes()) return store_tile(announce);
    announce(length);
    shared_.chunk.describe(head, offsets.all, length);
    shared_.chunk.join(staged, bitstreams, bits, offsets.before, index_,
                       [&] { return tile().parts(); });
    return shared_.chunk.length;
  }

 private:
  WL_DEVICE static std::byte* chunk() { return reinterpret_cast<std::byte*>(staged); }
  [[nodiscard]] WL_DEVICE ByteRun tile() const {
    assume_global(shared_.tile.data);
    return shared_.tile;
  }
  [[nodiscard]] WL_DEVICE u32 stored_bytes() const { return pad16(tile().size); }
  [[nodiscard]] WL_DEVICE std::byte* warp_smem() const {
    return chunk() + index_ * BitstreamWriter::kBytes;
  }
  [[nodiscard]] WL_DEVICE ByteRun fetched() const {
    return {warp_smem() + BitstreamWriter::kNumbersAt, tile().part(index_).size};
  }

  WL_DEVICE void copy_part_to(std::byte* smem) const {
    const ByteRun part = tile().part(index_);
    __syncwarp();
    if (can_access(part.data, part.size, sizeof(Quad))) {
#pragma unroll 4
      for (u32 at = lane_index() * sizeof(Quad); at < part.size; at += kLanes * sizeof(Quad))
        __pipeline_memcpy_async(smem + at, part.data + at, sizeof(Quad));
      finish_copy_to_shared();
    } else {
      copy_bytes(smem, part.data, part.size);
    }
    __syncwarp();
  }

  WL_DEVICE ByteRun fetch_part() const {
    copy_part_to(fetched().data);
    return fetched();
  }

  template <class Announce>
  WL_DEVICE u32 store_tile(Announce announce) const {
    copy_part_to(chunk() + index_ * float8::kPartBytes);
    const u32 at = tile().size + threadIdx.x;
    if (at < stored_bytes()) chunk()[at] = std::byte{0};
    return announce(stored_bytes());
  }

  Workspace& shared_;
  u32 index_;
};

__global__ void __launch_bounds__(lossless::kMostParts* kLanes, 3)
    encode_float8(const __grid_constant__ Jobs jobs, Epoch epoch, Stagger stagger) {
  __shared__ Workspace workspace;
  const Job& job = copy_job_to_shared(jobs);
  if (threadIdx.x == 0) {
    const Tile tile = job.tile(blockIdx.x - job.ahead);
    workspace.tile = {job.numbers_of(tile), tile.numbers()};
  }
  for (u32 value = threadIdx.x; value < float8::kValues; value += blockDim.x)
    workspace.counts[value] = 0;
  __syncthreads();
  stagger.delay_start();
  const u32 length = TileEncoder(workspace).encode([&](u32 known) {
    if (threadIdx.x == 0) DecoupledLookback(job, epoch).announce(blockIdx.x - job.ahead, known);
    return known;
  });
  append_chunk(job, epoch, staged, length);
}

}  // namespace
}  // namespace widelane::warp

namespace widelane {

void launch_float8_encode(const Jobs& jobs, u32 chunk_bytes, Stream stream) {
  using namespace warp;
  const u32 warps = lossless::warps_for(chunk_bytes);
  const u32 smem_bytes = warps * BitstreamWriter::kBytes;
  launch_with_smem<encode_float8>(jobs, warps * kLanes, smem_bytes, stream,
                                  begin_lookback(jobs, stream),
                                  Stagger::of(jobs, smem_bytes, chunk_bytes / 4 * 3));
}

}  // namespace widelane
