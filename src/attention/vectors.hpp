// The widest vectors of this CPU level.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <initializer_list>
#include <utility>

#include "core/vector_width.hpp"

namespace widelane::WL_LEVEL {

using Words = u32 __attribute__((vector_size(4 * kWidth)));

template <class Vector, class Make, u32... kLane>
WL_INLINE Vector each_lane(const Make& make, std::integer_sequence<u32, kLane...>) {
  return Vector{make(kLane)...};
}

template <class Vector, class Make>
WL_INLINE Vector each_lane(const Make& make) {
  return each_lane<Vector>(make, std::make_integer_sequence<u32, kWidth>());
}

template <u32 kTimes, u32... kLane>
WL_INLINE Floats repeat_lanes(Floats from, std::integer_sequence<u32, kLane...>) {
  return __builtin_shufflevector(from, from, kLane / kTimes...);
}

/// Repeats each of the first lanes kTimes times.
template <u32 kTimes>
WL_INLINE Floats repeat_lanes(Floats from) {
  return repeat_lanes<kTimes>(from, std::make_integer_sequence<u32, kWidth>());
}

/// A horizontal add: the sums of adjacent lanes of `a`, followed by those of `b`.
template <u32... kLane>
WL_INLINE Floats add_pairs(Floats a, Floats b, std::integer_sequence<u32, kLane...>) {
  return __builtin_shufflevector(a, b, 2 * kLane...) +
         __builtin_shufflevector(a, b, 2 * kLane + 1 ...);
}

/// Lane i is the sum of vectors[i].
template <u32 kCount = kWidth>
WL_INLINE Floats sums_of(const Floats* vectors) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    return add_pairs(sums_of<kCount / 2>(vectors), sums_of<kCount / 2>(vectors + kCount / 2),
                     std::make_integer_sequence<u32, kWidth>());
  }
}

/// Computes exp(x) for x up to 0, to within one ulp. NaN stays NaN.
WL_INLINE Floats exp_of(Floats x) {
  constexpr float kRounder = 0x1.8p23F;
  const Floats shifted = x * 1.44269504F + kRounder;
  const Floats whole = shifted - kRounder;
  // Cody-Waite range reduction: ln 2 is split in two, and the first part is short enough that its
  // product is exact.
  const Floats rest = x - whole * 0.693359375F + whole * 2.12194440e-4F;
  Floats sum = Floats{} + 1.0F / 5040;
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
    sum = sum * rest + term;
  const Floats power = bits_as<Floats>((bits_as<Words>(shifted) + 127) << 23);
  return x < -87 ? Floats{} : sum * power;
}

}  // namespace widelane::WL_LEVEL
