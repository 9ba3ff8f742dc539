// What the codecs need to know about element types.
#pragma once

#include <string>
#include <string_view>

#include "core/portable.hpp"
#include "widelane/tensor.hpp"

namespace widelane {

/// The unit that codecs see: an element, or half of a complex one.
enum class Number : u8 { kOpaque, kFloat16, kBFloat16, kFloat32, kFloat64 };

struct DTypeTraits {
  std::string_view name;
  u32 bytes;
  Number number;
  u32 number_bytes;
  u64 nan;  ///< The bits of a number that could not be restored.
};

bool is_dtype(unsigned code);
const DTypeTraits& traits_of(DType dtype);

/// Such as "bfloat16 [3, 384, 64]".
std::string describe(DType dtype, const Shape& shape);

}  // namespace widelane
