// A team as a block. A thread holds two runs of eight columns, 32 apart, so that the four threads
// of a row move 16-bit floats as neighbouring quads. The chunk lies in shared memory.
#pragma once

#include <cstddef>

#include "core/portable.hpp"
#include "format/tiling.hpp"

#define WL_LEVEL block
#define WL_UNROLL_SHARE WL_UNROLL

namespace widelane::block {

inline constexpr u32 kShare = 16;
inline constexpr u32 kRun = 8;
inline constexpr u32 kTeamThreads = 128;
inline constexpr u32 kRowThreads = kTileColumns / kShare;
inline constexpr u32 kRowsAtOnce = kTeamThreads / kRowThreads;
inline constexpr u32 kWarp = 32;
inline constexpr u32 kWholeWarp = ~0U;

template <class T>
using Share = T[kShare];

WL_DEVICE u32 thread_index() { return threadIdx.x; }
WL_DEVICE u32 row_slot() { return threadIdx.x / kRowThreads; }
WL_DEVICE u32 step_to(u32 i) { return i / kRun * 32 + i % kRun; }
WL_DEVICE u32 column_of(u32 i) { return threadIdx.x % kRowThreads * kRun + step_to(i); }
WL_DEVICE bool leads_row() { return threadIdx.x % kRowThreads == 0; }
WL_DEVICE void sync_team() { __syncthreads(); }
WL_DEVICE bool in_any_row(bool condition) { return __any_sync(kWholeWarp, condition) != 0; }

WL_DEVICE void add_up(u32& total, u32 value) {
  value = __reduce_add_sync(kWholeWarp, value);
  if (threadIdx.x % kWarp == 0) atomicAdd(&total, value);
}

WL_DEVICE void raise_to(u32& most, u32 value) {
  value = __reduce_max_sync(kWholeWarp, value);
  if (threadIdx.x % kWarp == 0) atomicMax(&most, value);
}

WL_DEVICE u32 max_of_row(u32 value) {
  WL_UNROLL
  for (int step = 1; step < kRowThreads; step *= 2) {
    value = max(value, __shfl_xor_sync(kWholeWarp, value, step));
  }
  return value;
}

/// The sum of a[i] * b[i].
WL_DEVICE float sum_of_row(const Share<float>& a, const Share<float>& b) {
  float halves[2] = {a[0] * b[0], a[1] * b[1]};
  WL_UNROLL
  for (u32 i = 2; i < kShare; ++i) halves[i % 2] += a[i] * b[i];
  float sum = halves[0] + halves[1];
  WL_UNROLL
  for (int step = 1; step < kRowThreads; step *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, step);
  return sum;
}

/// Each warp's part is kept apart and added in order, so that a tensor always gives the same frame.
struct ColumnSums {
  float sums[kTeamThreads / kWarp][kTileColumns];

  [[nodiscard]] WL_DEVICE float total(u32 column) const {
    float sum = 0;
    for (const auto& part : sums) sum += part[column];
    return sum;
  }
};

WL_DEVICE void sum_columns(const Share<float>& values, ColumnSums& out) {
  WL_UNROLL
  for (u32 i = 0; i < kShare; ++i) {
    float sum = values[i];
    WL_UNROLL
    for (int step = kRowThreads; step < kWarp; step *= 2) {
      sum += __shfl_xor_sync(kWholeWarp, sum, step);
    }
    if (threadIdx.x % kWarp < kRowThreads) out.sums[threadIdx.x / kWarp][column_of(i)] = sum;
  }
}

/// Multiplies by Sylvester's Hadamard matrix: four stages in registers, two between threads.
WL_DEVICE void rotate(Share<float>& values) {
  WL_UNROLL
  for (u32 step = 1; step < kShare; step *= 2) {
    WL_UNROLL
    for (u32 i = 0; i < kShare; ++i) {
      if ((i & step) != 0) continue;
      const float other = values[i + step];
      values[i + step] = values[i] - other;
      values[i] += other;
    }
  }
  WL_UNROLL
  for (int step = 1; step < kRowThreads; step *= 2) {
    const float sign = (threadIdx.x & step) != 0 ? -1.0F : 1.0F;
    WL_UNROLL
    for (float& value : values) value = fmaf(sign, value, __shfl_xor_sync(kWholeWarp, value, step));
  }
}

/// A share as it lies in memory.
template <class Bits>
struct Stored {
  static constexpr u32 kInWord = 4 / sizeof(Bits);
  u32 words[kShare / kInWord];

  [[nodiscard]] WL_DEVICE Bits get(u32 i) const {
    return static_cast<Bits>(words[i / kInWord] >> (i % kInWord * 16));
  }
};

/// Whether every row has all its columns and can be moved in quads, which kWhole below promises.
WL_DEVICE bool is_whole(const Tile& tile, const std::byte* numbers, u32 size) {
  return tile.last_columns == kTileColumns &&
         (reinterpret_cast<std::uintptr_t>(numbers) | tile.stride * size) % sizeof(Quad) == 0;
}

template <bool kWhole>
WL_DEVICE bool moves_as_quads(const std::byte* row, u32 columns) {
  return kWhole ||
         (columns == kTileColumns && reinterpret_cast<std::uintptr_t>(row) % sizeof(Quad) == 0);
}

/// Missing columns read as zero.
template <bool kWhole, class Bits>
WL_DEVICE void read_share(const std::byte* row, u32 columns, Stored<Bits>& share) {
  constexpr u32 kInWord = Stored<Bits>::kInWord;
  if (moves_as_quads<kWhole>(row, columns)) {
    WL_UNROLL
    for (u32 i = 0; i < kShare; i += 4 * kInWord) {
      const uint4 quad = __ldg(reinterpret_cast<const uint4*>(row + column_of(0) * sizeof(Bits) +
                                                              step_to(i) * sizeof(Bits)));
      memcpy(share.words + i / kInWord, &quad, sizeof quad);
    }
    return;
  }
  share = {};
  WL_UNROLL
  for (u32 i = 0; i < kShare; ++i) {
    const u32 bits = column_of(i) < columns ? load<Bits>(row + column_of(i) * sizeof(Bits)) : 0;
    share.words[i / kInWord] |= bits << (i % kInWord * 16);
  }
}

template <bool kWhole, class Bits>
WL_DEVICE void write_share(std::byte* row, u32 columns, const Share<Bits>& bits) {
  constexpr u32 kInWord = Stored<Bits>::kInWord;
  if (moves_as_quads<kWhole>(row, columns)) {
    WL_UNROLL
    for (u32 i = 0; i < kShare; i += 4 * kInWord) {
      const auto word = [&](u32 k) -> u32 {
        const Bits* first = bits + i + k * kInWord;
        return kInWord == 1 ? first[0] : __byte_perm(first[0], first[kInWord - 1], 0x5410);
      };
      *reinterpret_cast<uint4*>(row + column_of(0) * sizeof(Bits) + step_to(i) * sizeof(Bits)) = {
          word(0), word(1), word(2), word(3)};
    }
    return;
  }
  WL_UNROLL
  for (u32 i = 0; i < kShare; ++i) {
    if (column_of(i) < columns) store(row + column_of(i) * sizeof(Bits), bits[i]);
  }
}

/// A run's eight codes are `bits` bytes. Only the low byte of a code counts.
WL_DEVICE void put_codes(std::byte* row, u32 bits, const Share<u32>& codes) {
  const auto four = [&](u32 i) {
    const u32 even = __byte_perm(codes[i], codes[i + 2], 0x0400) & 0x00FF00FFU;
    const u32 odd = __byte_perm(codes[i + 1], codes[i + 3], 0x0400) & 0x00FF00FFU;
    const u32 pairs = even + odd * (1U << bits);
    return (pairs & 0xFFFFU) + (pairs >> 16) * (1U << 2 * bits);
  };
  WL_UNROLL
  for (u32 run = 0; run < kShare; run += kRun) {
    const u64 word = four(run) | u64{four(run + 4)} << (4 * bits);
    std::byte* at = row + column_of(run) / kRun * bits;
    if (bits == 4) {
      store(at, static_cast<u32>(word));
    } else if (bits == 8) {
      store(at, word);
    } else {
      WL_UNROLL
      for (u32 i = 0; i < 7; ++i) {
        if (i < bits) store(at + i, static_cast<u8>(word >> 8 * i));
      }
    }
  }
}

/// Reads 12 bytes from the word in which a run's codes start.
WL_DEVICE void get_codes(const std::byte* row, u32 bits, Share<u32>& codes) {
  WL_UNROLL
  for (u32 run = 0; run < kShare; run += kRun) {
    const u32 at = column_of(run) / kRun * bits;
    const auto* words = reinterpret_cast<const u32*>(row) + at / 4;
    const u32 low = __funnelshift_r(words[0], words[1], 8 * at);
    const u32 high = __funnelshift_rc(low, __funnelshift_r(words[1], words[2], 8 * at), 4 * bits);
    WL_UNROLL
    for (u32 i = 0; i < kRun; ++i)
      codes[run + i] = (i < 4 ? low : high) >> (i % 4 * bits) & ((1U << bits) - 1);
  }
}

}  // namespace widelane::block
