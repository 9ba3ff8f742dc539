// The CPU back end of block.hpp: a block of one thread, whose fragment is a whole row.
#pragma once

#include <cstddef>
#include <utility>

#include "core/portable.hpp"
#include "core/vector_width.hpp"
#include "format/tiling.hpp"

#define WL_UNROLL_FRAGMENT _Pragma("GCC unroll 1")

namespace widelane::WL_LEVEL {

inline constexpr u32 kFragmentSize = kTileColumns;
inline constexpr u32 kLeastBlockThreads = 1;
inline constexpr u32 kRowThreads = 1;

template <class T>
using Fragment = T[kFragmentSize];

WL_INLINE u32 block_threads() { return 1; }
WL_INLINE u32 thread_index() { return 0; }
WL_INLINE u32 row_slot() { return 0; }
WL_INLINE u32 column_of(u32 i) { return i; }
WL_INLINE bool leads_row() { return true; }
WL_INLINE void sync_block() {}
WL_INLINE bool in_any_row(bool condition) { return condition; }
WL_INLINE void block_sum(u32& total, u32 value) { total += value; }
WL_INLINE void block_max(u32& most, u32 value) { most = greater(most, value); }
WL_INLINE u32 max_of_row(u32 value) { return value; }

/// The sum of a[i] * b[i], in an order that vectorises.
WL_INLINE float sum_of_row(const Fragment<float>& a, const Fragment<float>& b) {
  float sums[16];
  WL_UNROLL_FRAGMENT
  for (u32 i = 0; i < 16; ++i) {
    sums[i] =
        (a[i] * b[i] + a[i + 16] * b[i + 16]) + (a[i + 32] * b[i + 32] + a[i + 48] * b[i + 48]);
  }
  WL_UNROLL_FRAGMENT
  for (u32 i = 0; i < 4; ++i) sums[i] = (sums[i] + sums[i + 4]) + (sums[i + 8] + sums[i + 12]);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

struct ColumnSums {
  float sums[kTileColumns];

  [[nodiscard]] WL_INLINE float total(u32 column) const { return sums[column]; }
};

WL_INLINE void sum_columns(const Fragment<float>& values, ColumnSums& out) {
  memcpy(out.sums, values, sizeof values);
}

/// The Hadamard butterflies within one vector, for lanes kApart apart, then twice that, and so on.
template <u32 kApart, u32... kLane>
WL_INLINE Floats rotate_lanes(Floats own, std::integer_sequence<u32, kLane...> lanes) {
  if constexpr (kApart == kWidth) {
    return own;
  } else {
    const Floats signs{((kLane & kApart) == 0 ? 1.0F : -1.0F)...};
    return rotate_lanes<2 * kApart>(
        __builtin_shufflevector(own, own, kLane ^ kApart...) + own * signs, lanes);
  }
}

/// The fast Walsh-Hadamard transform, in Sylvester's order. The additions happen in the same order
/// at every vector width, so the results are identical.
WL_INLINE void rotate(Fragment<float>& values) {
  constexpr u32 kCount = kFragmentSize / kWidth;
  Floats vectors[kCount];
  WL_UNROLL
  for (u32 i = 0; i < kCount; ++i)
    vectors[i] = rotate_lanes<1>(load<Floats>(values + i * kWidth),
                                 std::make_integer_sequence<u32, kWidth>());
  WL_UNROLL
  for (u32 apart = 1; apart < kCount; apart *= 2) {
    WL_UNROLL
    for (u32 i = 0; i < kCount; ++i) {
      if ((i & apart) != 0) continue;
      const Floats sum = vectors[i] + vectors[i + apart];
      vectors[i + apart] = vectors[i] - vectors[i + apart];
      vectors[i] = sum;
    }
  }
  WL_UNROLL
  for (u32 i = 0; i < kCount; ++i) store(values + i * kWidth, vectors[i]);
}

WL_INLINE void rotate_approx(Fragment<float>& values) { rotate(values); }
WL_INLINE float divide_approx(float a, float b) { return a / b; }

template <u32 kOffset>
WL_INLINE u32 look_up(const u32* table, u32 index) {
  return table[static_cast<int>(index - kOffset)];
}

/// A fragment in the dtype's own bits, as it was loaded from memory.
template <class Bits>
struct PackedFragment {
  Fragment<Bits> bits;

  [[nodiscard]] WL_INLINE Bits get(u32 i) const { return bits[i]; }
};

/// The CPU has no separate fast path for whole tiles.
WL_INLINE constexpr bool is_whole(const Tile& /*tile*/, const std::byte* /*numbers*/,
                                  u32 /*size*/) {
  return false;
}

/// Missing columns read as zero.
template <bool kWhole, class Bits>
WL_INLINE void read_fragment(const std::byte* row, u32 columns, PackedFragment<Bits>& fragment) {
  if (columns == kFragmentSize) {
    memcpy(&fragment, row, sizeof fragment);
  } else {
    fragment = {};
    memcpy(&fragment, row, columns * sizeof(Bits));
  }
}

template <bool kWhole, class Bits>
WL_INLINE void write_fragment(std::byte* row, u32 columns, const Fragment<Bits>& bits) {
  if (columns == kFragmentSize) {
    memcpy(row, bits, sizeof bits);
  } else {
    memcpy(row, bits, columns * sizeof(Bits));
  }
}

WL_INLINE void put_codes(std::byte* row, u32 bits, const Fragment<u32>& magnitudes,
                         const Fragment<float>& values) {
  u8 bytes[kFragmentSize];
  WL_UNROLL_FRAGMENT
  for (u32 i = 0; i < kFragmentSize; ++i)
    bytes[i] = static_cast<u8>(magnitudes[i] | bits_as<u32>(values[i]) >> 31 << (bits - 1));
  std::byte packed[kFragmentSize + sizeof(u64)];
  for (std::size_t i = 0; i < 8; ++i) {
    u64 word = load<u64>(bytes + 8 * i);
    word = (word & 0x00FF00FF00FF00FF) | (word & 0xFF00FF00FF00FF00) >> (8 - bits);
    word = (word & 0x0000FFFF0000FFFF) | (word & 0xFFFF0000FFFF0000) >> (16 - 2 * bits);
    store(packed + i * bits, (word & 0xFFFFFFFF) | (word >> 32) << (4 * bits));
  }
  for (std::size_t i = 0; i < bits; ++i) store(row + 8 * i, load<u64>(packed + 8 * i));
}

WL_INLINE void get_codes(const std::byte* row, u32 bits, Fragment<u32>& codes) {
  const u64 fours = (u64{1} << 4 * bits) - 1;
  const u64 twos = ((u64{1} << 2 * bits) - 1) * 0x0000000100000001;
  const u64 ones = ((u64{1} << bits) - 1) * 0x0001000100010001;
  u8 bytes[kFragmentSize];
  for (std::size_t i = 0; i < 8; ++i) {
    // Loads the 8 bytes that end with these codes. A row's codes are never at the start of a chunk,
    // so the load stays inside it.
    u64 word = load<u64>(row + (i + 1) * bits - 8) >> (64 - 8 * bits);
    word = (word & fours) | (word >> 4 * bits) << 32;
    word = (word & twos) | (word >> 2 * bits & twos) << 16;
    store(bytes + 8 * i, (word & ones) | (word >> bits & ones) << 8);
  }
  WL_UNROLL_FRAGMENT
  for (u32 i = 0; i < kFragmentSize; ++i) codes[i] = bytes[i];
}

}  // namespace widelane::WL_LEVEL
