// Accessors for a picture's samples and a tensor's numbers, on both the CPU and a GPU. They branch
// on the type at every access, which costs nothing noticeable because the video engines are far
// slower than memory.
#pragma once

#include <cmath>

#include "codec/fixed/arithmetic.hpp"
#include "format/clips.hpp"

namespace widelane::video {

/// NVIDIA's engines keep 10 bits at the top of 16, and FFmpeg at the bottom.
enum class Alignment : bool { kLow, kHigh };

struct Planes {
  std::byte* data[3];
  u32 pitch;  ///< In bytes.
  PictureFormat format;
  Alignment alignment;

  /// The three planes of a contiguous buffer.
  static Planes at(std::byte* data, u32 pitch, const PictureFormat& format, Alignment alignment) {
    const u64 plane = u64{pitch} * format.height;
    return {{data, data + plane, data + 2 * plane}, pitch, format, alignment};
  }
  [[nodiscard]] u64 plane_bytes() const { return u64{pitch} * format.height; }

  [[nodiscard]] WL_INLINE int get(u32 plane, u32 y, u32 x) const {
    const std::byte* from = place(plane, y, x);
    return format.depth == 8 ? load<u8>(from) : load<u16>(from) >> shift();
  }
  WL_INLINE void put(u32 plane, u32 y, u32 x, int sample) const {
    std::byte* to = place(plane, y, x);
    if (format.depth == 8) {
      store(to, static_cast<u8>(sample));
    } else {
      store(to, static_cast<u16>(sample << shift()));
    }
  }
  /// Rounds and clamps a value to a sample. NaN becomes 0.
  [[nodiscard]] WL_INLINE int nearest_sample(float value) const {
    return value > 0 ? static_cast<int>(lesser<float>(value + 0.5F, format.highest())) : 0;
  }

 private:
  [[nodiscard]] WL_INLINE u32 shift() const { return alignment == Alignment::kHigh ? 6 : 0; }
  [[nodiscard]] WL_INLINE std::byte* place(u32 plane, u32 y, u32 x) const {
    return data[plane] + y * pitch + x * format.sample_bytes();
  }
};

WL_INLINE bool is_finite(float value) { return fixed::magnitude_of(value) < fixed::kInfinity; }

/// An array of any dtype that `video` takes.
struct Numbers {
  std::byte* data;
  DType dtype;

  [[nodiscard]] WL_INLINE u32 bytes() const {
    return dtype == DType::kFloat32 ? 4 : dtype <= DType::kInt8 ? 1 : 2;
  }
  [[nodiscard]] WL_INLINE std::byte* at(u64 index) const { return data + index * bytes(); }
  /// The lowest value of an integer dtype.
  [[nodiscard]] WL_INLINE float lowest() const {
    return dtype == DType::kInt8 ? -128 : dtype == DType::kInt16 ? -32768 : 0;
  }

  [[nodiscard]] WL_INLINE float get(u64 index) const {
    const std::byte* from = at(index);
    switch (dtype) {
      case DType::kUInt8:
        return load<u8>(from);
      case DType::kInt8:
        return load<std::int8_t>(from);
      case DType::kUInt16:
        return load<u16>(from);
      case DType::kInt16:
        return load<std::int16_t>(from);
      case DType::kFloat16:
        return fixed::Float16::widen(load<u16>(from));
      case DType::kBFloat16:
        return fixed::BFloat16::widen(load<u16>(from));
      default:
        return load<float>(from);
    }
  }

  /// Rounds to nearest, ties to even, and saturates. NaN becomes the largest value.
  WL_INLINE void put(u64 index, float value) const {
    std::byte* to = at(index);
    switch (dtype) {
      case DType::kFloat16:
        return store(to, fixed::saturate<fixed::Float16>(value));
      case DType::kBFloat16:
        return store(to, fixed::saturate<fixed::BFloat16>(value));
      case DType::kFloat32:
        return store(to, fixed::saturate<fixed::Float32>(value));
      default:
        break;
    }
    const float highest = lowest() + (bytes() == 1 ? 255 : 65535);
    const auto whole = static_cast<int>(rintf(greater(lesser(highest, value), lowest())));
    if (bytes() == 1) {
      store(to, static_cast<u8>(whole));
    } else {
      store(to, static_cast<u16>(whole));
    }
  }

  /// Copies one number's bits unchanged.
  WL_INLINE void copy(u64 index, const std::byte* from) const {
    for (u32 i = 0; i < bytes(); ++i) at(index)[i] = from[i];
  }
};

/// Computes origin + step * steps with two separate roundings, as the format requires.
WL_INLINE float value_at(float origin, float step, int steps) {
  return fixed::restore(static_cast<float>(steps), 1, step, origin);
}

/// Sets one bit of an array that other threads also write.
WL_INLINE void mark(u32* marks, u32 bit) {
#ifdef __CUDA_ARCH__
  atomicOr(marks + bit / 32, 1U << bit % 32);
#else
  marks[bit / 32] |= 1U << bit % 32;
#endif
}

}  // namespace widelane::video
