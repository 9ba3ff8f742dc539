// The GPU back end of block.hpp. A thread's fragment is two runs of eight columns, 32 apart, so
// that the four threads of a row access 16-bit floats as consecutive 16-byte vectors. The chunk is
// in shared memory.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <cstddef>

#include "codec/shared_memory.cuh"
#include "core/portable.hpp"
#include "format/tiling.hpp"

#define WL_LEVEL block
#define WL_UNROLL_FRAGMENT WL_UNROLL

namespace widelane::block {

inline constexpr u32 kFragmentSize = 16;
inline constexpr u32 kRun = 8;
inline constexpr u32 kLeastBlockThreads = 128;
inline constexpr u32 kMostBlockThreads = 512;
inline constexpr u32 kRowThreads = kTileColumns / kFragmentSize;
inline constexpr u32 kWarp = 32;
inline constexpr u32 kWholeWarp = ~0U;

template <class T>
using Fragment = T[kFragmentSize];

WL_DEVICE u32 block_threads() { return blockDim.x; }
WL_DEVICE u32 thread_index() { return threadIdx.x; }
WL_DEVICE u32 row_slot() { return threadIdx.x / kRowThreads; }
WL_DEVICE u32 step_to(u32 i) { return i / kRun * 32 + i % kRun; }
WL_DEVICE u32 column_of(u32 i) { return threadIdx.x % kRowThreads * kRun + step_to(i); }
WL_DEVICE bool leads_row() { return threadIdx.x % kRowThreads == 0; }
WL_DEVICE void sync_block() {
  __pipeline_wait_prior(0);
  __syncthreads();
}
WL_DEVICE bool in_any_row(bool condition) { return __any_sync(kWholeWarp, condition) != 0; }

WL_DEVICE void block_sum(u32& total, u32 value) {
  value = __reduce_add_sync(kWholeWarp, value);
  if (threadIdx.x % kWarp == 0) atomicAdd(&total, value);
}

WL_DEVICE void block_max(u32& most, u32 value) {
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
WL_DEVICE float sum_of_row(const Fragment<float>& a, const Fragment<float>& b) {
  float halves[2] = {a[0] * b[0], a[1] * b[1]};
  WL_UNROLL
  for (u32 i = 2; i < kFragmentSize; ++i) halves[i % 2] += a[i] * b[i];
  float sum = halves[0] + halves[1];
  WL_UNROLL
  for (int step = 1; step < kRowThreads; step *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, step);
  return sum;
}

/// Each warp's partial sums are stored separately and added in a fixed order. Float atomics would
/// make the frame differ from run to run.
struct ColumnSums {
  float sums[kLeastBlockThreads / kWarp][kTileColumns];

  [[nodiscard]] WL_DEVICE float total(u32 column) const {
    float sum = 0;
    for (const auto& part : sums) sum += part[column];
    return sum;
  }
};

WL_DEVICE void sum_columns(const Fragment<float>& values, ColumnSums& out) {
  WL_UNROLL
  for (u32 i = 0; i < kFragmentSize; ++i) {
    float sum = values[i];
    WL_UNROLL
    for (int step = kRowThreads; step < kWarp; step *= 2) {
      sum += __shfl_xor_sync(kWholeWarp, sum, step);
    }
    if (threadIdx.x % kWarp < kRowThreads) out.sums[threadIdx.x / kWarp][column_of(i)] = sum;
  }
}

/// The butterfly stages of the Walsh-Hadamard transform that stay within one thread, from a
/// distance of `first` on.
WL_DEVICE void rotate_within(Fragment<float>& values, u32 first) {
  WL_UNROLL
  for (u32 step = first; step < kFragmentSize; step *= 2) {
    WL_UNROLL
    for (u32 i = 0; i < kFragmentSize; ++i) {
      if ((i & step) != 0) continue;
      const float other = values[i + step];
      values[i + step] = values[i] - other;
      values[i] += other;
    }
  }
}

WL_DEVICE void rotate(Fragment<float>& values) {
  rotate_within(values, 1);
  WL_UNROLL
  for (int step = 1; step < kRowThreads; step *= 2) {
    const float sign = (threadIdx.x & step) != 0 ? -1.0F : 1.0F;
    WL_UNROLL
    for (float& value : values) value = fmaf(sign, value, __shfl_xor_sync(kWholeWarp, value, step));
  }
}

/// The Hadamard transform to 11 bits of precision, which is enough for an encoder. One TF32 mma
/// does three butterfly stages: the first, and the two that cross threads. Its A operand has 16
/// rows, so each of the warp's eight tile rows supplies two of them.
WL_DEVICE void rotate_approx(Fragment<float>& values) {
  const u32 column = threadIdx.x % kWarp / kRowThreads;
  const float even = __popc(threadIdx.x & column / 2) % 2 != 0 ? -1.0F : 1.0F;
  const float odd = column % 2 != 0 ? -even : even;
  WL_UNROLL
  for (u32 i = 0; i < kFragmentSize; i += 4) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%10, %10, %10, %10};"
        : "=f"(values[i]), "=f"(values[i + 1]), "=f"(values[i + 2]), "=f"(values[i + 3])
        : "r"(__float_as_uint(values[i])), "r"(__float_as_uint(values[i + 2])),
          "r"(__float_as_uint(values[i + 1])), "r"(__float_as_uint(values[i + 3])),
          "r"(__float_as_uint(even)), "r"(__float_as_uint(odd)), "f"(0.0F));
  }
  rotate_within(values, 2);
}

/// Divides by multiplying with an approximate reciprocal. `b` must be a normal number.
WL_DEVICE float divide_approx(float a, float b) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
  return a * b;
}

/// Returns table[index - kOffset]. The offset is folded into the base address, outside the caller's
/// loop.
template <u32 kOffset>
WL_DEVICE u32 look_up(const u32* table, u32 index) {
  const u32 address = opaque(shared_address(table) - kOffset * 4);
  return *shared_at<u32>(address + index * 4);
}

/// A fragment in the dtype's own bits, as it was loaded from memory.
template <class Bits>
struct PackedFragment {
  static constexpr u32 kInWord = 4 / sizeof(Bits);
  u32 words[kFragmentSize / kInWord];

  [[nodiscard]] WL_DEVICE Bits get(u32 i) const {
    return static_cast<Bits>(words[i / kInWord] >> (i % kInWord * 16));
  }
};

/// Whether every row has all 64 columns and is aligned to 16 bytes. kWhole, below, promises this.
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
WL_DEVICE void read_fragment(const std::byte* row, u32 columns, PackedFragment<Bits>& fragment) {
  constexpr u32 kInWord = PackedFragment<Bits>::kInWord;
  if (moves_as_quads<kWhole>(row, columns)) {
    WL_UNROLL
    for (u32 i = 0; i < kFragmentSize; i += 4 * kInWord) {
      const uint4 quad = __ldg(reinterpret_cast<const uint4*>(row + column_of(0) * sizeof(Bits) +
                                                              step_to(i) * sizeof(Bits)));
      memcpy(fragment.words + i / kInWord, &quad, sizeof quad);
    }
    return;
  }
  fragment = {};
  WL_UNROLL
  for (u32 i = 0; i < kFragmentSize; ++i) {
    const u32 bits = column_of(i) < columns ? load<Bits>(row + column_of(i) * sizeof(Bits)) : 0;
    fragment.words[i / kInWord] |= bits << (i % kInWord * 16);
  }
}

template <bool kWhole, class Bits>
WL_DEVICE void write_fragment(std::byte* row, u32 columns, const Fragment<Bits>& bits) {
  constexpr u32 kInWord = PackedFragment<Bits>::kInWord;
  if (moves_as_quads<kWhole>(row, columns)) {
    WL_UNROLL
    for (u32 i = 0; i < kFragmentSize; i += 4 * kInWord) {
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
  for (u32 i = 0; i < kFragmentSize; ++i) {
    if (column_of(i) < columns) store(row + column_of(i) * sizeof(Bits), bits[i]);
  }
}

/// Packs the fragment's codes; a run's eight codes take `bits` bytes. A code's top bit is the sign
/// of its entry in `values`. The rest are the low bits of its entry in `magnitudes`, in which the
/// sign's position must be clear.
WL_DEVICE void put_codes(std::byte* row, u32 bits, const Fragment<u32>& magnitudes,
                         const Fragment<float>& values) {
  const u32 sign_places = ((1U << bits) + 1) * ((1U << 2 * bits) + 1) << (bits - 1);
  const auto four = [&](u32 first) {
    u32 codes = 0;
    u32 signs = 0;
    WL_UNROLL
    for (u32 i = 0; i < 4; ++i) {
      codes = __funnelshift_r(codes, magnitudes[first + i], bits);
      signs = __funnelshift_l(__float_as_uint(values[first + 3 - i]), signs, bits);
    }
    return codes >> (32 - 4 * bits) | (signs & sign_places);
  };
  WL_UNROLL
  for (u32 run = 0; run < kFragmentSize; run += kRun) {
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

/// Unpacks the fragment's codes. For each run it reads 12 bytes from the word in which the codes
/// start, which may reach past the end of the row.
WL_DEVICE void get_codes(const std::byte* row, u32 bits, Fragment<u32>& codes) {
  WL_UNROLL
  for (u32 run = 0; run < kFragmentSize; run += kRun) {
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
