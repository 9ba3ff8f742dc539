// The CPU back end of lanes.hpp. It uses GCC's vector extensions, and intrinsics only for
// operations that those lack.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include <cstddef>
#include <utility>

#include "codec/entropy/code.hpp"
#include "core/vector_width.hpp"

#define WL_OUTLINE inline __attribute__((noinline))

namespace widelane::WL_LEVEL {

inline constexpr u32 kLanes = 32;
inline constexpr u32 kParts = kLanes / kWidth;
/// Whether encoders pipeline their loads in software. A CPU prefetches instead.
inline constexpr bool kLoadsAhead = false;
inline constexpr bool kSpecialises = false;

template <class T>
using Vector __attribute__((vector_size(sizeof(T) * kWidth))) = T;
using Part = Vector<u32>;

struct Lanes {
  Part parts[kParts];

  Lanes() = default;
  WL_INLINE Lanes(u32 value) {  // NOLINT(google-explicit-constructor): scalars mix with lanes.
    WL_UNROLL
    for (Part& part : parts) part = Part{} + value;
  }
};
/// A mask has all bits set in the lanes where its condition is true, and none in the others.
using Mask = Lanes;

#define WL_EACH_PART(expression)                                         \
  Lanes result;                                                          \
  WL_UNROLL                                                              \
  for (u32 p = 0; p < kParts; ++p) result.parts[p] = (Part)(expression); \
  return result
#define WL_LANES_OPERATOR(op)                                   \
  WL_INLINE Lanes operator op(const Lanes& a, const Lanes& b) { \
    WL_EACH_PART(a.parts[p] op b.parts[p]);                     \
  }
WL_LANES_OPERATOR(+)
WL_LANES_OPERATOR(-)
WL_LANES_OPERATOR(*)
WL_LANES_OPERATOR(&)
WL_LANES_OPERATOR(|)
WL_LANES_OPERATOR(^)
WL_LANES_OPERATOR(<<)
WL_LANES_OPERATOR(>>)
WL_LANES_OPERATOR(<)
WL_LANES_OPERATOR(>=)
WL_LANES_OPERATOR(==)
WL_LANES_OPERATOR(!=)
#undef WL_LANES_OPERATOR
WL_INLINE Lanes operator<<(const Lanes& a, u32 bits) { WL_EACH_PART(a.parts[p] << bits); }
WL_INLINE Lanes operator>>(const Lanes& a, u32 bits) { WL_EACH_PART(a.parts[p] >> bits); }
WL_INLINE Mask operator!(const Mask& mask) { WL_EACH_PART(~mask.parts[p]); }

WL_INLINE Mask all_lanes() { return ~0U; }

WL_INLINE Lanes select(const Mask& mask, const Lanes& a, const Lanes& b) {
  WL_EACH_PART(mask.parts[p] != 0 ? a.parts[p] : b.parts[p]);
}

WL_INLINE Lanes least(const Lanes& a, const Lanes& b) {
  WL_EACH_PART(a.parts[p] < b.parts[p] ? a.parts[p] : b.parts[p]);
}
WL_INLINE Lanes greatest(const Lanes& a, const Lanes& b) {
  WL_EACH_PART(a.parts[p] < b.parts[p] ? b.parts[p] : a.parts[p]);
}
WL_INLINE Lanes shift_signed(const Lanes& a, u32 bits) {
  WL_EACH_PART((Vector<std::int32_t>)a.parts[p] >> bits);
}
/// The top `count` bits of each lane. Only the low five bits of `count` are used.
WL_INLINE Lanes top_bits(const Lanes& a, const Lanes& count) {
  WL_EACH_PART(a.parts[p] >> 1 >> (~count.parts[p] & 31));
}
WL_INLINE Lanes top_halves(const Lanes& low, const Lanes& high) {
  return (low >> 16) | (high & 0xFFFF0000U);
}
/// Shifts left. Only the low five bits of `count` are used.
WL_INLINE Lanes drop_top(const Lanes& a, const Lanes& count) { return a << (count & 31U); }
WL_INLINE Lanes byte_of(const Lanes& a, u32 k) { return (a >> 8 * k) & 0xFFU; }
/// Packs byte 1 of four words into one, the first lowest.
WL_INLINE Lanes second_bytes(const Lanes (&a)[4]) {
  return byte_of(a[0], 1) | (a[1] & 0xFF00U) | ((a[2] & 0xFF00U) << 8) | (a[3] >> 8 << 24);
}
WL_INLINE Part swap_bytes(Part a) {
#if defined(__AVX512F__)
  return (Part)_mm512_shuffle_epi8(
      (__m512i)a, _mm512_set4_epi32(0x0C0D0E0F, 0x08090A0B, 0x04050607, 0x00010203));
#elif defined(__AVX2__)
  return (Part)_mm256_shuffle_epi8(
      (__m256i)a,
      _mm256_broadcastsi128_si256(_mm_set_epi32(0x0C0D0E0F, 0x08090A0B, 0x04050607, 0x00010203)));
#else
  return a << 24 | (a & 0xFF00) << 8 | (a >> 8 & 0xFF00) | a >> 24;
#endif
}
WL_INLINE Lanes swap_bytes(const Lanes& a) { WL_EACH_PART(swap_bytes(a.parts[p])); }
/// Converts each lane, as a signed integer, to float, and returns the float's bits.
WL_INLINE Lanes float_bits(const Lanes& a) {
  WL_EACH_PART(__builtin_convertvector((Vector<std::int32_t>)a.parts[p], Vector<float>));
}

WL_INLINE u32 lane_value(const Lanes& a, u32 lane) { return a.parts[lane / kWidth][lane % kWidth]; }

WL_INLINE u32 sum_across(const Lanes& a) {
  u32 sum = 0;
  for (u32 lane = 0; lane < kLanes; ++lane) sum += lane_value(a, lane);
  return sum;
}

WL_INLINE u32 max_across(const Lanes& a) {
  u32 most = 0;
  for (u32 lane = 0; lane < kLanes; ++lane) most = greater(most, lane_value(a, lane));
  return most;
}

/// Concatenates two vectors, and returns the one that starts at lane `kFirst`.
template <u32 kFirst>
WL_INLINE Part window(Part low, Part high) {
  return [&]<u32... kLane>(std::integer_sequence<u32, kLane...>) __attribute__((always_inline)) {
#if __has_builtin(__builtin_shufflevector)
    return __builtin_shufflevector(low, high, (kFirst + kLane)...);
#else
    return __builtin_shuffle(low, high, Part{(kFirst + kLane)...});
#endif
  }(std::make_integer_sequence<u32, kWidth>{});
}

/// Shifts the lanes up by `kBy`. The first `kBy` lanes are filled from the last lanes of `before`.
template <u32 kBy>
WL_INLINE Lanes shift_lanes(const Lanes& a, const Lanes& before) {
  WL_EACH_PART(
      window<kWidth - kBy>(p == 0 ? before.parts[kParts - 1] : a.parts[p - 1], a.parts[p]));
}

/// These return each lane's neighbour. The first and the last lane get their own value.
WL_INLINE Lanes left_neighbour(const Lanes& a) { return shift_lanes<1>(a, lane_value(a, 0)); }
WL_INLINE Lanes right_neighbour(const Lanes& a) {
  WL_EACH_PART(
      window<1>(a.parts[p], p + 1 == kParts ? Part{} + a.parts[p][kWidth - 1] : a.parts[p + 1]));
}

template <u32 kStep = 1>
WL_INLINE Part running_sum(Part a) {
  if constexpr (kStep < kWidth) a = running_sum<2 * kStep>(a + window<kWidth - kStep>(Part{}, a));
  return a;
}
WL_INLINE Lanes running_sum(const Lanes& a) {
  WL_EACH_PART(running_sum(a.parts[p]) + (p == 0 ? 0 : result.parts[p - 1][kWidth - 1]));
}

WL_INLINE Lanes lane_index() {
  Lanes result;
  WL_UNROLL
  for (u32 lane = 0; lane < kLanes; ++lane) result.parts[lane / kWidth][lane % kWidth] = lane;
  return result;
}

/// Packs a mask into one bit for each lane, like a ballot.
WL_INLINE u32 bits_of(Part mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask);
#else
  return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
#endif
}

WL_INLINE Part or_parts(const Lanes& a) {
  Part merged{};
  WL_UNROLL
  for (const Part& part : a.parts) merged |= part;
  return merged;
}

WL_INLINE bool any(const Mask& mask) { return bits_of(or_parts(mask)) != 0; }

WL_INLINE u32 or_across(const Lanes& a) {
  const Part merged = or_parts(a);
  u32 result = 0;
  for (u32 i = 0; i < kWidth; ++i) result |= merged[i];
  return result;
}

template <u32 kStride>
WL_INLINE Part gather_part(const void* table, Part index) {
#if defined(__AVX512F__)
  return (Part)_mm512_mask_i32gather_epi32(__m512i{}, 0xFFFF, (__m512i)index, table, kStride);
#elif defined(__AVX2__)
  // AVX2's own gather is slower than this on AMD's cores, and on Intel's with recent microcode.
  const auto four = [table](u64 low, u64 high) __attribute__((always_inline)) {
    const auto at = [table](u64 i) __attribute__((always_inline)) {
      return load<int>(static_cast<const std::byte*>(table) + i * kStride);
    };
    return _mm_setr_epi32(at(low & 0xFFFFFFFF), at(low >> 32), at(high & 0xFFFFFFFF),
                          at(high >> 32));
  };
  const auto pairs = (__m256i)index;
  return (Part)_mm256_set_m128i(four(pairs[2], pairs[3]), four(pairs[0], pairs[1]));
#else
  const auto at = [&](int i) {
    return load<u32>(static_cast<const std::byte*>(table) + std::size_t{index[i]} * kStride);
  };
  return Part{at(0), at(1), at(2), at(3)};
#endif
}

/// Loads the first four bytes of table[index] in each lane, even if an entry is smaller.
template <class T>
WL_INLINE Lanes gather(const T* table, const Lanes& index) {
  WL_EACH_PART(gather_part<sizeof(T)>(table, index.parts[p]));
}

/// No two lanes may have the same index.
template <class T>
WL_INLINE void scatter(T* table, const Lanes& index, const Lanes& value) {
  for (u32 lane = 0; lane < kLanes; ++lane)
    table[lane_value(index, lane)] = static_cast<T>(lane_value(value, lane));
}

/// Adds one to table[index] for each of the first `count` lanes.
WL_INLINE void tally(u32* table, const Lanes& index, u32 count) {
  u32 values[kLanes];
  memcpy(values, &index, sizeof values);
  for (u32 lane = 0; lane < count; ++lane) ++table[values[lane]];
}

/// Integer division through float. It is exact while the quotient is below 2^22, because the
/// estimate is then off by at most one, which the remainder corrects.
WL_INLINE Part divide_part(Part x, Part divisor) {
  using Signed = Vector<std::int32_t>;
  const auto estimate = __builtin_convertvector(x, Vector<float>) /
                        __builtin_convertvector((Signed)divisor, Vector<float>);
  const auto quotient = (Part) __builtin_convertvector(estimate, Signed);
  const auto rest = (Signed)(x - quotient * divisor);
  return quotient + (Part)(rest >> 31) - (Part)(rest >= (Signed)divisor);
}

WL_INLINE Lanes divide(const Lanes& x, const Lanes& divisor) {
  WL_EACH_PART(divide_part(x.parts[p], divisor.parts[p]));
}

struct Codes {
  Lanes packed;
};

WL_INLINE Codes look_up(const Code* table, const Lanes& index) { return {gather(table, index)}; }
/// Divides by a symbol's frequency. The GPU's version may return a quotient that is one too small.
WL_INLINE Lanes divide_approx(const Lanes& x, const Codes& codes) {
  return divide(x, codes.packed >> 16);
}

WL_INLINE Quad load_common(const std::byte* from) { return load<Quad>(from); }

template <class T>
WL_INLINE Lanes load_lanes(const std::byte* from, u32 count = kLanes, u32 stride = sizeof(T)) {
  T values[kLanes] = {};
  if (count != kLanes || stride != sizeof(T)) {
    for (std::size_t lane = 0; lane < count; ++lane) values[lane] = load<T>(from + lane * stride);
    from = reinterpret_cast<const std::byte*>(values);
  }
  const auto part = [from](u32 p) __attribute__((always_inline)) {
    Vector<T> narrow;
    memcpy(&narrow, from + p * sizeof narrow, sizeof narrow);
    return __builtin_convertvector(narrow, Part);
  };
  WL_EACH_PART(part(p));
}
#undef WL_EACH_PART

template <class T>
WL_INLINE void store_lanes(std::byte* to, const Lanes& a, u32 count = kLanes,
                           u32 stride = sizeof(T)) {
  T values[kLanes];
  const bool whole = count == kLanes && stride == sizeof(T);
  std::byte* packed = whole ? to : reinterpret_cast<std::byte*>(values);
  WL_UNROLL
  for (u32 p = 0; p < kParts; ++p) {
    const auto narrow = __builtin_convertvector(a.parts[p], Vector<T>);
    memcpy(packed + p * sizeof narrow, &narrow, sizeof narrow);
  }
  if (whole) return;
  for (std::size_t lane = 0; lane < count; ++lane) store(to + lane * stride, values[lane]);
}

template <class T>
WL_INLINE void copy_lanes(std::byte* to, u32 to_stride, const std::byte* from, u32 from_stride,
                          u32 count) {
  if (count == kLanes && to_stride == sizeof(T) && from_stride == sizeof(T)) {
    memcpy(to, from, kLanes * sizeof(T));
    return;
  }
#pragma GCC unroll 8
  for (std::size_t lane = 0; lane < count; ++lane)
    store(to + lane * to_stride, load<T>(from + lane * from_stride));
}

/// Loads `rows` rows that are `pitch` bytes apart, applies `map` to each number, and calls use(row,
/// lanes). The GPU's version may also call it for further rows, up to kMostRows. Lanes past `count`
/// get map(0).
template <class T, u32 kMostRows, class Map, class Use>
WL_INLINE void load_mapped(const std::byte* from, u64 pitch, u32 rows, u32 count, u32 stride,
                           Map map, Use use) {
  T values[kMostRows][kLanes] = {};
  for (u32 row = 0; row < rows; ++row)
    copy_lanes<T>(reinterpret_cast<std::byte*>(values[row]), sizeof(T), from + row * pitch, stride,
                  count);
  for (u32 row = 0; row < rows; ++row) {
    u32 mapped[kLanes];
    for (u32 lane = 0; lane < kLanes; ++lane) mapped[lane] = map(values[row][lane]);
    use(row, load<Lanes>(mapped));
  }
}

/// Stores map(word, old) for each lane's word of get(row). `old` is the number that was in memory
/// if `updates` is set, and otherwise 0.
template <class T, u32 kMostRows, class Get, class Map>
WL_INLINE void store_mapped(std::byte* to, u64 pitch, u32 rows, u32 count, u32 stride, bool updates,
                            Get get, Map map) {
  for (u32 row = 0; row < rows; ++row, to += pitch) {
    T values[kLanes] = {};
    auto* bytes = reinterpret_cast<std::byte*>(values);
    if (updates) copy_lanes<T>(bytes, sizeof(T), to, stride, count);
    u32 words[kLanes];
    store(words, get(row));
    for (u32 lane = 0; lane < kLanes; ++lane) values[lane] = map(words[lane], values[lane]);
    copy_lanes<T>(to, stride, bytes, sizeof(T), count);
  }
}

WL_INLINE void assume_global(const void* /*address*/) {}
WL_INLINE void assume_shared(const void* /*address*/) {}
WL_INLINE bool can_access(const std::byte* /*address*/, u64 /*stride*/, u32 /*alignment*/) {
  return true;
}
WL_INLINE void prefetch(const std::byte* address, u32 bytes) {
  for (u32 at = 0; at < bytes; at += 64) __builtin_prefetch(address + at);
}
inline constexpr u32 kPrefetchedRows = 16;
WL_INLINE void prefetch_rows(const std::byte* first, u64 pitch, u32 bytes) {
  for (u32 row = 0; row < kPrefetchedRows; ++row) prefetch(first + row * pitch, bytes);
}
WL_INLINE bool is_leader() { return true; }
WL_INLINE void sync_lanes() {}

}  // namespace widelane::WL_LEVEL
