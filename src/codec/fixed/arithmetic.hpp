// The numbers in a `fixed` chunk, and the decoder's rounded steps. The format fixes all of it, so
// that every machine restores the same bits.
#pragma once

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "core/dtype.hpp"

namespace widelane::fixed {

inline constexpr u32 kSignBit = 0x80000000U;
inline constexpr u32 kInfinity = 0x7F800000U;

WL_INLINE u32 magnitude_of(float value) { return bits_as<u32>(value) & ~kSignBit; }

/// narrow() takes a value of at most kLargest, and rounds to nearest, ties to even.
struct Float32 {
  using Bits = u32;
  static constexpr float kLargest = 0x1.FFFFFEp127F;

  WL_INLINE static float widen(Bits bits) { return bits_as<float>(bits); }
  WL_INLINE static Bits narrow(float value) { return bits_as<u32>(value); }
};

struct BFloat16 {
  using Bits = u16;
  static constexpr float kLargest = 0x1.FEp127F;

  WL_INLINE static float widen(Bits bits) { return bits_as<float>(u32{bits} << 16); }
  WL_INLINE static Bits narrow(float value) {
#ifdef __CUDA_ARCH__
    return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
    const u32 bits = bits_as<u32>(value);
    return static_cast<Bits>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
#endif
  }
};

struct Float16 {
  using Bits = u16;
  static constexpr float kLargest = 65504.0F;

  WL_INLINE static float widen(Bits bits) {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    const u32 magnitude = bits & 0x7FFFU;
    const u32 normal = (magnitude << 13) + (magnitude >= 0x7C00 ? 224U << 23 : 112U << 23);
    const u32 subnormal = bits_as<u32>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
    return bits_as<float>((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000U) << 16);
#endif
  }
  WL_INLINE static Bits narrow(float value) {
#ifdef __CUDA_ARCH__
    return __half_as_ushort(__float2half_rn(value));
#else
    const u32 magnitude = magnitude_of(value);
    const u32 normal = (magnitude - (112U << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    // Floats from one half up are 2^-24 apart, as subnormal halves are.
    const u32 subnormal = bits_as<u32>(bits_as<float>(magnitude) + 0.5F) & 0x7FF;
    return static_cast<Bits>((magnitude < 113U << 23 ? subnormal : normal) |
                             (bits_as<u32>(value) >> 16 & 0x8000));
#endif
  }
};

template <class Use>
void with_float(Number number, Use use) {
  if (number == Number::kBFloat16) return use(BFloat16{});
  if (number == Number::kFloat16) return use(Float16{});
  return use(Float32{});
}

/// NaN becomes the largest value.
template <class Float>
WL_INLINE typename Float::Bits saturate(float value) {
#ifdef __CUDA_ARCH__
  return Float::narrow(fmaxf(fminf(value, Float::kLargest), -Float::kLargest));
#else
  value = value < Float::kLargest ? value : Float::kLargest;
  return Float::narrow(value > -Float::kLargest ? value : -Float::kLargest);
#endif
}

/// For a value that is not negative. On a GPU it is part of the step before.
WL_INLINE float at_most_one(float value) {
#ifdef __CUDA_ARCH__
  return __saturatef(value);
#else
  return value < 1 ? value : 1;
#endif
}

/// Three roundings. The host's code is compiled without contraction.
WL_INLINE float restore(float rotated, float gain, float scale, float mean) {
#ifdef __CUDA_ARCH__
  return __fadd_rn(__fmul_rn(__fmul_rn(rotated, gain), scale), mean);
#else
  return rotated * gain * scale + mean;
#endif
}

/// A channel's gain falls by half in 16 codes. It carries the column's sign of the rotation.
WL_INLINE float signed_gain(u32 code, u32 column) {
  constexpr u64 kNegativeColumns = 0xB7E151628AED2A6AULL;
  return bits_as<float>((0x3F800000U - (code << 19)) | static_cast<u32>(kNegativeColumns >> column)
                                                           << 31);
}

// Each row has a 16-bit entry: two flags, and the top 14 bits of a positive float.
inline constexpr u32 kRowMarksNan = 0x8000;
inline constexpr u32 kRowUncentred = 0x4000;
inline constexpr u32 kRowScaleMask = 0x3FFF;
/// From here up, where that float would not be finite, the row is the exact row of that rank.
inline constexpr u32 kRowFirstExact = 0x3FC0;

/// Whether the row is exact or marks NaN, and so is more than levels times a scale.
WL_INLINE bool is_special_row(u32 entry) { return (entry & ~kRowUncentred) >= kRowFirstExact; }
WL_INLINE float scale_of(u32 entry) { return bits_as<float>((entry & kRowScaleMask) << 17); }
WL_INLINE u32 nearest_scale(float scale) {
  return lesser((bits_as<u32>(scale) + 0x10000) >> 17, kRowFirstExact - 1);
}

}  // namespace widelane::fixed
