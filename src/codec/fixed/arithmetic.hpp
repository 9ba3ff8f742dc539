// The number formats in a `fixed` chunk, and the decoder's floating-point steps. The format
// specifies every rounding, so that all machines restore the same bits.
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

/// These three types convert between a dtype's bits and float. narrow() takes a magnitude of at
/// most kLargest, and rounds to nearest, ties to even.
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
    // Floats from 0.5 to 1 are 2^-24 apart, like subnormal halves, so adding 0.5 does the rounding.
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

/// Narrows a value, clamped to the finite range. NaN becomes the largest value.
template <class Float>
WL_INLINE typename Float::Bits saturate(float value) {
#ifdef __CUDA_ARCH__
  return Float::narrow(fmaxf(fminf(value, Float::kLargest), -Float::kLargest));
#else
  value = value < Float::kLargest ? value : Float::kLargest;
  return Float::narrow(value > -Float::kLargest ? value : -Float::kLargest);
#endif
}

/// Clamps a value that is not negative to 1. On a GPU this folds into the preceding instruction.
WL_INLINE float at_most_one(float value) {
#ifdef __CUDA_ARCH__
  return __saturatef(value);
#else
  return value < 1 ? value : 1;
#endif
}

/// Computes rotated * gain * scale + mean with three separate roundings, and no FMA. The host's
/// code is compiled with contraction off.
WL_INLINE float restore(float rotated, float gain, float scale, float mean) {
#ifdef __CUDA_ARCH__
  return __fadd_rn(__fmul_rn(__fmul_rn(rotated, gain), scale), mean);
#else
  return rotated * gain * scale + mean;
#endif
}

/// Decodes a channel's gain, which halves every 16 codes. Its sign is the column's fixed
/// pseudo-random sign in the randomised Hadamard transform.
WL_INLINE float signed_gain(u32 code, u32 column) {
  constexpr u64 kNegativeColumns = 0xB7E151628AED2A6AULL;
  return bits_as<float>((0x3F800000U - (code << 19)) | static_cast<u32>(kNegativeColumns >> column)
                                                           << 31);
}

// Each row has a 16-bit entry: two flags, and its scale as the top 14 bits of a positive float.
inline constexpr u32 kRowMarksNan = 0x8000;
inline constexpr u32 kRowUncentred = 0x4000;
inline constexpr u32 kRowScaleMask = 0x3FFF;
/// Scales from here up would not be finite. They mean instead that the row is stored exactly, as
/// exact row number scale - kRowFirstExact.
inline constexpr u32 kRowFirstExact = 0x3FC0;

/// Whether the row is exact or flags NaNs, and so cannot be decoded as just levels times a scale.
WL_INLINE bool is_special_row(u32 entry) { return (entry & ~kRowUncentred) >= kRowFirstExact; }
WL_INLINE float scale_of(u32 entry) { return bits_as<float>((entry & kRowScaleMask) << 17); }
WL_INLINE u32 nearest_scale(float scale) {
  return lesser((bits_as<u32>(scale) + 0x10000) >> 17, kRowFirstExact - 1);
}

}  // namespace widelane::fixed
