// What the codecs need to know about element types.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/portable.hpp"
#include "widelane/tensor.hpp"

namespace widelane {

/// The type of a number, which is the unit that codecs work on: an element, or half of a complex
/// one. kOpaque is anything but a float of 16 bits or more.
enum class Number : u8 { kOpaque, kFloat16, kBFloat16, kFloat32, kFloat64 };

/// How a real number's bits give its value.
struct Encoding {
  u8 fraction_bits;  ///< 0 for an integer.
  bool is_signed;

  [[nodiscard]] WL_INLINE bool is_float() const { return fraction_bits != 0; }
};

struct DTypeTraits {
  std::string_view name;
  u32 bytes;
  Number number;
  u32 number_bytes;
  u64 nan;  ///< The bit pattern that fills numbers which could not be restored.
};

bool is_dtype(unsigned code);
const DTypeTraits& traits_of(DType dtype);
/// Only integers, and floats with a sign, an exponent and a fraction as in IEEE 754, have one.
std::optional<Encoding> encoding_of(DType dtype);
bool is_integer(DType dtype);

/// Such as "bfloat16 [3, 384, 64]".
std::string describe(DType dtype, const Shape& shape);

}  // namespace widelane
