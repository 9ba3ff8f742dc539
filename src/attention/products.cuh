// The two matrix products of attention, Q K^T and P V, over a tile of 512 rows by 64 columns, for a
// block of four warps. Outside the products, warp q works only for query q, and a lane holds two
// adjacent columns or every 32nd row.
//
// A tile provides run(row, r), which returns the eight columns from 8r on, or zeros for a masked
// row. 16-bit tiles use the tensor cores. An mma takes eight vectors and there are only four, so
// each is split into its rounded value and the rounding error, which keeps nearly full precision.
#pragma once

#include <type_traits>

#include "attention/page.hpp"
#include "codec/fixed/arithmetic.hpp"

namespace widelane::attention {

inline constexpr u32 kLanes = 32;
inline constexpr u32 kThreads = kQueries * kLanes;
inline constexpr u32 kLaneRows = kPageTokens / kLanes;
inline constexpr u32 kWarpRows = kPageTokens / kQueries;
inline constexpr u32 kRun = 8;

using Columns = float[2];
using Rows = float[kLaneRows];

WL_DEVICE u32 lane() { return threadIdx.x % kLanes; }
WL_DEVICE u32 warp() { return threadIdx.x / kLanes; }
WL_DEVICE u32 row_of(u32 i) { return i * kLanes + lane(); }

WL_DEVICE float warp_sum(float value) {
  WL_UNROLL
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(~0U, value, step);
  return value;
}

/// The maximum over the warp, ignoring NaN.
WL_DEVICE float warp_max(float value) {
  WL_UNROLL
  for (int step = 1; step < kLanes; step *= 2)
    value = fmaxf(value, __shfl_xor_sync(~0U, value, step));
  return value;
}

template <class Float>
struct Run {
  static constexpr u32 kWords = kRun * sizeof(typename Float::Bits) / sizeof(u32);
  u32 words[kWords];
};

/// Shared memory through which the warps exchange operands and results. The caller must place a
/// barrier between one product and the next.
struct Exchange {
  /// The rows are padded to avoid bank conflicts between queries.
  alignas(16) u32 by_row[kQueries][kPageTokens + 8];
  alignas(16) u32 by_column[kQueries][kQueries][kTileColumns];
};

template <class Float>
class Products {
 public:
  /// Computes each row's dot product with the warp's query.
  template <class Tile>
  WL_DEVICE static void score(const Tile& tile, const Columns& query, Exchange& smem, Rows& dots) {
    const float unit = unit_of(query);
    store(&smem.by_column[0][warp()][2 * lane()],
          uint2{split(query[0] / unit), split(query[1] / unit)});
    __syncthreads();
    const u32 g = lane() / 4, t = lane() % 4;
    uint2 operands[4];
    WL_UNROLL
    for (u32 step = 0; step < 4; ++step)
      operands[step] = operand(&smem.by_column[0][g / 2][step / 2 * 32 + t * kRun + step % 2 * 4]);
#pragma unroll 4
    for (u32 i = 0; i < kWarpRows; i += 16) {
      const u32 row = warp() * kWarpRows + i + g;
      float sums[4] = {};
      WL_UNROLL
      for (u32 half = 0; half < 2; ++half) {
        const Run<Float> a = tile.run(row, 4 * half + t), b = tile.run(row + 8, 4 * half + t);
        multiply({a.words[0], b.words[0], a.words[1], b.words[1]}, operands[2 * half], sums);
        multiply({a.words[2], b.words[2], a.words[3], b.words[3]}, operands[2 * half + 1], sums);
      }
      smem.by_row[t][row] = bits_as<u32>(sums[0] + sums[1]);
      smem.by_row[t][row + 8] = bits_as<u32>(sums[2] + sums[3]);
    }
    __syncthreads();
    WL_UNROLL
    for (u32 i = 0; i < kLaneRows; ++i)
      dots[i] = bits_as<float>(smem.by_row[warp()][row_of(i)]) * unit;
  }

  /// Computes the sum of the rows, weighted by the warp's weights.
  template <class Tile>
  WL_DEVICE static void weigh(const Tile& tile, const Rows& weights, Exchange& smem,
                              Columns& total) {
    const float unit = unit_of(weights), inverse = 1 / unit;
    // The weights are permuted so that one vector load, below, gives a thread every fourth of 16
    // rows.
    const u32 place = (lane() & 16) + lane() % 4 * 4 + lane() / 4 % 4;
    WL_UNROLL
    for (u32 i = 0; i < kLaneRows; ++i)
      smem.by_row[warp()][i * kLanes + place] = split(weights[i] * inverse);
    __syncthreads();
    const u32 g = lane() / 4, t = lane() % 4;
    float sums[4][4] = {};
#pragma unroll 4
    for (u32 i = 0; i < kWarpRows; i += 16) {
      const u32 first = warp() * kWarpRows + i;
      const Run<Float> a = tile.run(first + t, g), b = tile.run(first + t + 4, g),
                       c = tile.run(first + t + 8, g), d = tile.run(first + t + 12, g);
      const uint2 factors = operand(&smem.by_row[g / 2][first + 4 * t]);
      WL_UNROLL
      for (u32 k = 0; k < 4; ++k) {
        multiply(
            {__byte_perm(a.words[k], b.words[k], kLow), __byte_perm(a.words[k], b.words[k], kHigh),
             __byte_perm(c.words[k], d.words[k], kLow), __byte_perm(c.words[k], d.words[k], kHigh)},
            factors, sums[k]);
      }
    }
    WL_UNROLL
    for (u32 k = 0; k < 4; ++k) {
      store(&smem.by_column[warp()][t][g * kRun + 2 * k],
            float2{sums[k][0] + sums[k][1], sums[k][2] + sums[k][3]});
    }
    __syncthreads();
    total[0] = total[1] = 0;
    for (const auto& part : smem.by_column) {
      const auto pair = load<float2>(&part[warp()][2 * lane()]);
      total[0] += pair.x * unit;
      total[1] += pair.y * unit;
    }
  }

 private:
  static constexpr u32 kLow = 0x5410, kHigh = 0x7632;

  /// A power of two that brings the warp's largest value well into float16's range.
  template <u32 kCount>
  WL_DEVICE static float unit_of(const float (&values)[kCount]) {
    float most = 0;
    WL_UNROLL
    for (const float value : values) most = fmaxf(most, fabsf(value));
    const u32 exponent = __reduce_max_sync(~0U, bits_as<u32>(most)) >> 23;
    return bits_as<float>((greater(exponent, 14U) - 13) << 23);
  }

  WL_DEVICE static u32 split(float value) {
    const u16 rounded = Float::narrow(value);
    return rounded | u32{Float::narrow(value - Float::widen(rounded))} << 16;
  }

  /// Loads four split values as an mma's B operand. Even columns of B take the rounded values, and
  /// odd columns the rounding errors.
  WL_DEVICE static uint2 operand(const u32* values) {
    const auto four = load<Quad>(values);
    const u32 part = lane() / 4 % 2 == 0 ? kLow : kHigh;
    return {__byte_perm(four.x, four.y, part), __byte_perm(four.z, four.w, part)};
  }

  WL_DEVICE static void multiply(const Quad& a, const uint2& b, float (&c)[4]) {
#define WL_MULTIPLY(type)                                          \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
    if constexpr (std::is_same_v<Float, fixed::BFloat16>) {
      WL_MULTIPLY("bf16");
    } else {
      WL_MULTIPLY("f16");
    }
#undef WL_MULTIPLY
  }
};

/// Float32 tiles do not use the tensor cores. Each warp reads the whole tile, four rows at a time,
/// and multiplies in full precision.
template <>
class Products<fixed::Float32> {
 public:
  template <class Tile>
  WL_DEVICE static void score(const Tile& tile, const Columns& query, Exchange& smem, Rows& dots) {
    float own[kRun];
    WL_UNROLL
    for (u32 k = 0; k < kRun; ++k)
      own[k] = __shfl_sync(~0U, query[k % 2], lane() % kRun * 4 + k / 2);
#pragma unroll 4
    for (u32 i = 0; i < kPageTokens; i += 4) {
      const u32 row = i + lane() / kRun;
      const auto run = tile.run(row, lane() % kRun);
      float sum = 0;
      WL_UNROLL
      for (u32 k = 0; k < kRun; ++k) sum += own[k] * bits_as<float>(run.words[k]);
      WL_UNROLL
      for (int step = 1; step < kRun; step *= 2) sum += __shfl_xor_sync(~0U, sum, step);
      if (lane() % kRun == 0) smem.by_row[warp()][row] = bits_as<u32>(sum);
    }
    __syncwarp();
    WL_UNROLL
    for (u32 i = 0; i < kLaneRows; ++i) dots[i] = bits_as<float>(smem.by_row[warp()][row_of(i)]);
  }

  template <class Tile>
  WL_DEVICE static void weigh(const Tile& tile, const Rows& weights, Exchange& smem,
                              Columns& total) {
    WL_UNROLL
    for (u32 i = 0; i < kLaneRows; ++i) smem.by_row[warp()][row_of(i)] = bits_as<u32>(weights[i]);
    __syncwarp();
    float sums[kRun] = {};
#pragma unroll 4
    for (u32 i = 0; i < kPageTokens; i += 4) {
      const u32 row = i + lane() / kRun;
      const auto run = tile.run(row, lane() % kRun);
      WL_UNROLL
      for (u32 k = 0; k < kRun; ++k)
        sums[k] += bits_as<float>(smem.by_row[warp()][row]) * bits_as<float>(run.words[k]);
    }
    WL_UNROLL
    for (u32 k = 0; k < kRun; ++k) {
      sums[k] += __shfl_xor_sync(~0U, sums[k], kRun);
      sums[k] += __shfl_xor_sync(~0U, sums[k], 2 * kRun);
      const float found = __shfl_sync(~0U, sums[k], lane() / 4);
      if (lane() % 4 == k / 2) total[k % 2] = found;
    }
  }
};

}  // namespace widelane::attention
