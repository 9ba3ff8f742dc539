// The value that a number's bits stand for, to measure what a lossy codec did to it.
#pragma once

#include <cmath>
#include <cstddef>

#include "codec/fixed/arithmetic.hpp"

namespace widelane::bench {

inline long double value_of_float8(u8 bits, bool is_e4m3) {
  if (!is_e4m3) return fixed::Float16::widen(static_cast<u16>(bits << 8));
  if ((bits & 0x7F) == 0x7F) return NAN;
  return 256 * fixed::Float16::widen(static_cast<u16>((bits & 0x80) << 8 | (bits & 0x7F) << 7));
}

/// A number's exact value, for any dtype that a lossy codec takes.
inline long double value_of(DType dtype, const std::byte* number) {
  switch (dtype) {
    case DType::kUInt8:
      return load<u8>(number);
    case DType::kInt8:
      return load<std::int8_t>(number);
    case DType::kUInt16:
      return load<u16>(number);
    case DType::kInt16:
      return load<std::int16_t>(number);
    case DType::kUInt32:
      return load<u32>(number);
    case DType::kInt32:
      return load<std::int32_t>(number);
    case DType::kUInt64:
      return load<u64>(number);
    case DType::kInt64:
      return load<std::int64_t>(number);
    case DType::kFloat8E4M3:
    case DType::kFloat8E5M2:
      return value_of_float8(load<u8>(number), dtype == DType::kFloat8E4M3);
    case DType::kFloat16:
      return fixed::Float16::widen(load<u16>(number));
    case DType::kBFloat16:
      return fixed::BFloat16::widen(load<u16>(number));
    case DType::kFloat32:
      return load<float>(number);
    case DType::kFloat64:
      return load<double>(number);
    default:
      throw Error("no lossy codec takes " + std::string(name_of(dtype)));
  }
}

}  // namespace widelane::bench
