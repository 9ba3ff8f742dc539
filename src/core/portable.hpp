// Macros, types and small functions for code that is compiled for both the host and the device.
#pragma once

#include <cstdint>
#include <cstring>

// Always inlined: the CPU kernels are built once for each instruction set, and a shared out-of-line
// copy could carry instructions that the machine lacks.
#ifdef __CUDACC__
#define WL_INLINE __host__ __device__ __forceinline__
#define WL_DEVICE __device__ __forceinline__
#define WL_LAMBDA
#define WL_UNROLL _Pragma("unroll")
#else
#define WL_INLINE inline __attribute__((always_inline))
#define WL_DEVICE WL_INLINE
#define WL_LAMBDA __attribute__((always_inline))
#define WL_UNROLL _Pragma("GCC unroll 16")
#endif

namespace widelane {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;

/// 16 bytes: the unit in which frames are laid out, copied and summed.
struct alignas(16) Quad {
  u32 x, y, z, w;
};

template <class T>
WL_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
WL_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
template <class T>
WL_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}
template <class T>
WL_INLINE constexpr T pad16(T bytes) {
  return (bytes + 15) & ~T{15};
}

template <class To, class From>
WL_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

/// Reads a T. On the host the address may have any alignment; on the device it needs that of T.
template <class T>
WL_INLINE T load(const void* from) {
#ifdef __CUDA_ARCH__
  return *static_cast<const T*>(from);
#else
  T value;
  memcpy(&value, from, sizeof value);
  return value;
#endif
}

template <class T>
WL_INLINE void store(void* to, const T& value) {
#ifdef __CUDA_ARCH__
  *static_cast<T*>(to) = value;
#else
  memcpy(to, &value, sizeof value);
#endif
}

}  // namespace widelane
