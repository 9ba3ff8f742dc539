// How callers describe their memory. Nothing here owns any.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "widelane/error.hpp"

namespace widelane {

/// Element types. The numbers are stored in frames.
enum class DType : std::uint8_t {
  kBool = 0,
  kUInt8 = 1,
  kInt8 = 2,
  kUInt16 = 3,
  kInt16 = 4,
  kUInt32 = 5,
  kInt32 = 6,
  kUInt64 = 7,
  kInt64 = 8,
  kFloat8E4M3 = 9,
  kFloat8E5M2 = 10,
  kFloat16 = 11,
  kBFloat16 = 12,
  kFloat32 = 13,
  kFloat64 = 14,
  kComplex32 = 15,
  kComplex64 = 16,
  kComplex128 = 17,
  kFloat8E4M3Fnuz = 18,
  kFloat8E5M2Fnuz = 19,
  kFloat8E8M0 = 20,
  kFloat4E2M1x2 = 21,
};

/// Bytes in one element.
WIDELANE_API std::size_t size_of(DType dtype);
/// The name that PyTorch uses, such as "bfloat16" or "float8_e4m3fn".
WIDELANE_API std::string_view name_of(DType dtype);
/// Takes those names, and "bf16", "fp16", "fp32" and "fp64", in any case.
WIDELANE_API DType parse_dtype(std::string_view name);

/// The host, or one CUDA device.
struct Device {
  int index = -1;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {index}; }
  [[nodiscard]] constexpr bool is_cuda() const { return index >= 0; }
  bool operator==(const Device&) const = default;
};

/// "cpu" or "cuda:N".
WIDELANE_API std::string name_of(Device device);
/// CUDA devices that can be used: 0 without a GPU, a driver, or CUDA in this build.
WIDELANE_API int gpu_count();

/// A cudaStream_t. The default is CUDA's default stream. Work on the host ignores it.
struct Stream {
  void* handle = nullptr;
};

using Shape = std::vector<std::int64_t>;

inline constexpr std::size_t kMaxRank = 64;
/// The most elements in a tensor. Dimensions of zero count as one.
inline constexpr std::int64_t kMaxElements = std::int64_t{1} << 40;

/// Bytes in a dense tensor. Refuses a negative dimension and a shape past the limits above.
WIDELANE_API std::size_t size_of(DType dtype, const Shape& shape);

/// A tensor in the caller's memory, at any alignment.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::kUInt8;
  Shape shape{};
  Device device{};
  /// In elements, and may be negative or (in a source) zero. Empty means dense and row-major.
  std::vector<std::int64_t> strides{};
};

}  // namespace widelane
