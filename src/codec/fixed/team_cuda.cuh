// A team as a block, in which each thread holds eight neighbouring columns: 16 bytes of a 16-bit
// float. The chunk lies in shared memory.
#pragma once

#include <cstddef>

#include "core/portable.hpp"
#include "format/tiling.hpp"

#define WL_LEVEL block
#define WL_UNROLL_SHARE WL_UNROLL

namespace widelane::block {

inline constexpr u32 kShare = 8;
inline constexpr u32 kTeamThreads = 256;
inline constexpr u32 kRowThreads = kTileColumns / kShare;
inline constexpr u32 kRowsAtOnce = kTeamThreads / kRowThreads;
inline constexpr u32 kWarp = 32;
inline constexpr u32 kWholeWarp = ~0U;

template <class T>
using Share = T[kShare];

WL_DEVICE u32 thread_index() { return threadIdx.x; }
WL_DEVICE u32 row_slot() { return threadIdx.x / kRowThreads; }
WL_DEVICE u32 first_column() { return threadIdx.x % kRowThreads * kShare; }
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
  float sum = 0;
  WL_UNROLL
  for (u32 i = 0; i < kShare; ++i) sum += a[i] * b[i];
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
    if (threadIdx.x % kWarp < kRowThreads) out.sums[threadIdx.x / kWarp][first_column() + i] = sum;
  }
}

/// Multiplies by Sylvester's Hadamard matrix: three stages in registers, three between threads.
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

WL_DEVICE bool moves_as_quads(const std::byte* at, u32 columns) {
  return first_column() + kShare <= columns &&
         reinterpret_cast<std::uintptr_t>(at) % sizeof(Quad) == 0;
}

/// Missing columns read as zero.
template <class Bits>
WL_DEVICE void read_share(const std::byte* row, u32 columns, Share<Bits>& bits) {
  const std::byte* at = row + first_column() * sizeof(Bits);
  u32 words[sizeof bits / sizeof(u32)] = {};
  if (moves_as_quads(at, columns)) {
    WL_UNROLL
    for (u32 i = 0; i < sizeof bits / sizeof(Quad); ++i) {
      const auto quad = load<Quad>(at + i * sizeof(Quad));
      memcpy(words + 4 * i, &quad, sizeof quad);
    }
  } else {
    WL_UNROLL
    for (u32 i = 0; i < kShare; ++i) {
      if (first_column() + i >= columns) break;
      words[i * sizeof(Bits) / 4] |= u32{load<Bits>(at + i * sizeof(Bits))}
                                     << (i * sizeof(Bits) % 4 * 8);
    }
  }
  WL_UNROLL
  for (u32 i = 0; i < kShare; ++i) {
    bits[i] = static_cast<Bits>(words[i * sizeof(Bits) / 4] >> (i * sizeof(Bits) % 4 * 8));
  }
}

template <class Bits>
WL_DEVICE void write_share(std::byte* row, u32 columns, const Share<Bits>& bits) {
  std::byte* at = row + first_column() * sizeof(Bits);
  if (moves_as_quads(at, columns)) {
    const auto word = [&](u32 i) -> u32 {
      return sizeof(Bits) == 4
                 ? bits[i]
                 : __byte_perm(bits[2 * i % kShare], bits[(2 * i + 1) % kShare], 0x5410);
    };
    WL_UNROLL
    for (u32 i = 0; i < sizeof bits / sizeof(u32); i += 4) {
      store(at + 4 * i, Quad{word(i), word(i + 1), word(i + 2), word(i + 3)});
    }
    return;
  }
  WL_UNROLL
  for (u32 i = 0; i < kShare; ++i) {
    if (first_column() + i < columns) store(at + i * sizeof(Bits), bits[i]);
  }
}

/// A thread's eight codes are `bits` bytes. Only the low byte of a code counts.
WL_DEVICE void put_codes(std::byte* row, u32 bits, const Share<u32>& codes) {
  const auto four = [&](u32 i) {
    const u32 even = __byte_perm(codes[i], codes[i + 2], 0x0400) & 0x00FF00FFU;
    const u32 odd = __byte_perm(codes[i + 1], codes[i + 3], 0x0400) & 0x00FF00FFU;
    const u32 pairs = even + (odd << bits);
    return (pairs & 0xFFFFU) + ((pairs >> 16) << (2 * bits));
  };
  const u64 word = four(0) | u64{four(4)} << (4 * bits);
  std::byte* at = row + threadIdx.x % kRowThreads * bits;
  if (bits == 4) return store(at, static_cast<u32>(word));
  if (bits == 8) return store(at, word);
  WL_UNROLL
  for (u32 i = 0; i < 7; ++i) {
    if (i < bits) store(at + i, static_cast<u8>(word >> 8 * i));
  }
}

/// Reads up to 12 bytes from the word in which the thread's codes start.
WL_DEVICE void get_codes(const std::byte* row, u32 bits, Share<u32>& codes) {
  const u32 at = threadIdx.x % kRowThreads * bits;
  const auto* words = reinterpret_cast<const u32*>(row) + at / 4;
  const u32 low = __funnelshift_r(words[0], words[1], 8 * at);
  const u32 high = __funnelshift_rc(low, __funnelshift_r(words[1], words[2], 8 * at), 4 * bits);
  WL_UNROLL
  for (u32 i = 0; i < kShare; ++i)
    codes[i] = (i < 4 ? low : high) >> (i % 4 * bits) & ((1U << bits) - 1);
}

}  // namespace widelane::block
