// The body of the kernels behind sum_frames(). A block decodes its tile of each frame into scratch
// memory, and then adds the tiles up while they are still in L2. Beside the decoder's own staging,
// shared memory has no room for a tile of float32 sums.
#pragma once

#include "codec/launch.cuh"
#include "codec/sum.hpp"

namespace widelane {

inline constexpr u32 kSumThreads = 256;

/// Sums the tile in accesses of `Unit`, of which each thread has four in flight.
template <class Float, class Unit>
WL_DEVICE void sum_tile(const FrameSum& sum, const Tile& tile) {
  using Bits = typename Float::Bits;
  constexpr u32 kBytesInUnit = sizeof(Unit);
  constexpr u32 kInUnit = kBytesInUnit / sizeof(Bits);
  constexpr u32 kInRow = kTileColumns / kInUnit;
  constexpr u32 kRowsAtOnce = kSumThreads / kInRow;
  constexpr u32 kInFlight = 4;
  struct alignas(Unit) Numbers {
    Bits bits[kInUnit];
  };
  const u32 column = threadIdx.x % kInRow * kInUnit;
#pragma unroll 1
  for (u32 first = threadIdx.x / kInRow; first < tile.rows; first += kInFlight * kRowsAtOnce) {
    const auto exists = [&](u32 k) {
      const u32 row = first + k * kRowsAtOnce;
      return row < tile.rows && column < tile.columns_in(row);
    };
    const auto offset = [&](u32 k) {
      return (tile.first + (first + k * kRowsAtOnce) * tile.stride + column) * sizeof(Bits);
    };
    float totals[kInFlight][kInUnit] = {};
#pragma unroll 1
    for (u32 term = 0; term < sum.count; ++term) {
      Unit units[kInFlight] = {};
      WL_UNROLL
      for (u32 k = 0; k < kInFlight; ++k) {
        if (exists(k)) units[k] = load<Unit>(sum.terms[term].numbers + offset(k));
      }
      WL_UNROLL
      for (u32 k = 0; k < kInFlight; ++k) {
        const auto numbers = bits_as<Numbers>(units[k]);
        WL_UNROLL
        for (u32 i = 0; i < kInUnit; ++i) {
          const float value = Float::widen(numbers.bits[i]);
          totals[k][i] = term == 0 ? value : totals[k][i] + value;
        }
      }
    }
    WL_UNROLL
    for (u32 k = 0; k < kInFlight; ++k) {
      if (sum.divisor != 1) {
        WL_UNROLL
        for (float& total : totals[k]) total = __fdiv_rn(total, sum.divisor);
      }
      Numbers numbers;
      WL_UNROLL
      for (u32 i = 0; i < kInUnit; ++i)
        numbers.bits[i] = round_result<Float>(totals[k][i], sum.layout.nan);
      if (exists(k)) store(sum.out + offset(k), bits_as<Unit>(numbers));
    }
  }
}

/// `decode(job)` restores chunk blockIdx.x of a job, as the coder's own kernel does.
template <class Float, class Decode>
WL_DEVICE void decode_and_sum(const FrameSum& sum, Decode decode) {
  __shared__ Job job;
  if (threadIdx.x == 0) {
    job.layout = sum.layout;
    job.begin = sum.layout.index_end();
    job.limit = job.begin + sum.layout.max_bytes(0, sum.layout.chunks);
    job.status = sum.status;
    job.signal = {};
    job.first = 0;
    job.count = sum.layout.chunks;
  }
  auto addresses = reinterpret_cast<std::uintptr_t>(sum.out);
#pragma unroll 1
  for (u32 i = 0; i < sum.count; ++i) {
    const FrameSum::Term& term = sum.terms[i];
    addresses |= reinterpret_cast<std::uintptr_t>(term.numbers);
    if (term.frame == nullptr) continue;
    if (threadIdx.x == 0) {
      job.tensor = term.numbers;
      job.header = const_cast<std::byte*>(term.frame);
      job.index = job.header + sum.layout.header.bytes;
      job.chunks = job.header + job.begin;
      job.overflow = term.overflow;
      job.room = term.room;
    }
    __syncthreads();
    decode(job);
    __syncthreads();
  }
  using Bits = typename Float::Bits;
  const Tile tile = sum.layout.tiling.tile(blockIdx.x);
  const u64 lengths = tile.first | tile.stride | tile.columns | tile.last_columns;
  if ((addresses | lengths * sizeof(Bits)) % sizeof(Quad) == 0) {
    sum_tile<Float, Quad>(sum, tile);
  } else {
    sum_tile<Float, Bits>(sum, tile);
  }
}

template <auto kKernel>
void launch_sum(const FrameSum& sum, u32 smem_bytes, Stream stream) {
  allow_large_smem<kKernel>();
  gpu::launch(kKernel, {sum.layout.chunks, kSumThreads, smem_bytes}, stream, sum);
  gpu::check_launch();
}

}  // namespace widelane
