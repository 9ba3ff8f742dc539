#include "core/dtype.hpp"

#include <array>
#include <utility>

#include "core/units.hpp"

namespace widelane {
namespace {

constexpr u64 kNan32 = 0x7FC00000;
constexpr u64 kNan64 = 0x7FF8000000000000;

// The rows are in the order of DType's values.
constexpr auto kTraits = std::to_array<DTypeTraits>({
    {"bool", 1, Number::kOpaque, 1, 0},
    {"uint8", 1, Number::kOpaque, 1, 0},
    {"int8", 1, Number::kOpaque, 1, 0},
    {"uint16", 2, Number::kOpaque, 2, 0},
    {"int16", 2, Number::kOpaque, 2, 0},
    {"uint32", 4, Number::kOpaque, 4, 0},
    {"int32", 4, Number::kOpaque, 4, 0},
    {"uint64", 8, Number::kOpaque, 8, 0},
    {"int64", 8, Number::kOpaque, 8, 0},
    {"float8_e4m3fn", 1, Number::kOpaque, 1, 0x7F},
    {"float8_e5m2", 1, Number::kOpaque, 1, 0x7E},
    {"float16", 2, Number::kFloat16, 2, 0x7E00},
    {"bfloat16", 2, Number::kBFloat16, 2, 0x7FC0},
    {"float32", 4, Number::kFloat32, 4, kNan32},
    {"float64", 8, Number::kFloat64, 8, kNan64},
    {"complex32", 4, Number::kFloat16, 2, 0x7E00},
    {"complex64", 8, Number::kFloat32, 4, kNan32},
    {"complex128", 16, Number::kFloat64, 8, kNan64},
    {"float8_e4m3fnuz", 1, Number::kOpaque, 1, 0x80},
    {"float8_e5m2fnuz", 1, Number::kOpaque, 1, 0x80},
    {"float8_e8m0fnu", 1, Number::kOpaque, 1, 0xFF},
    {"float4_e2m1fn_x2", 1, Number::kOpaque, 1, 0},
});

constexpr auto kShortNames = std::to_array<std::pair<std::string_view, DType>>({
    {"bf16", DType::kBFloat16},
    {"fp16", DType::kFloat16},
    {"fp32", DType::kFloat32},
    {"fp64", DType::kFloat64},
});

}  // namespace

bool is_dtype(unsigned code) { return code < kTraits.size(); }

const DTypeTraits& traits_of(DType dtype) {
  const auto code = static_cast<unsigned>(dtype);
  if (!is_dtype(code)) throw Error("unknown dtype number " + std::to_string(code));
  return kTraits[code];
}

std::optional<Encoding> encoding_of(DType dtype) {
  switch (dtype) {
    case DType::kUInt8:
    case DType::kUInt16:
    case DType::kUInt32:
    case DType::kUInt64:
      return Encoding{0, false};
    case DType::kInt8:
    case DType::kInt16:
    case DType::kInt32:
    case DType::kInt64:
      return Encoding{0, true};
    case DType::kFloat8E4M3:
      return Encoding{3, true};
    case DType::kFloat8E5M2:
      return Encoding{2, true};
    case DType::kFloat16:
      return Encoding{10, true};
    case DType::kBFloat16:
      return Encoding{7, true};
    case DType::kFloat32:
      return Encoding{23, true};
    case DType::kFloat64:
      return Encoding{52, true};
    default:
      return std::nullopt;
  }
}

bool is_integer(DType dtype) {
  const std::optional<Encoding> encoding = encoding_of(dtype);
  return encoding && !encoding->is_float();
}

std::size_t size_of(DType dtype) { return traits_of(dtype).bytes; }

std::string_view name_of(DType dtype) { return traits_of(dtype).name; }

DType parse_dtype(std::string_view name) {
  const std::string wanted = fold_case(name);
  for (const auto& [short_name, dtype] : kShortNames) {
    if (short_name == wanted) return dtype;
  }
  std::string known;
  for (std::size_t code = 0; code < kTraits.size(); ++code) {
    if (kTraits[code].name == wanted) return static_cast<DType>(code);
    known.append(code == 0 ? "" : ", ").append(kTraits[code].name);
  }
  throw Error("unknown dtype '" + std::string(name) + "'; the dtypes are " + known);
}

std::string describe(DType dtype, const Shape& shape) {
  std::string text = std::string(name_of(dtype)) + " [";
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    text.append(axis == 0 ? "" : ", ").append(std::to_string(shape[axis]));
  }
  return text + "]";
}

std::size_t size_of(DType dtype, const Shape& shape) {
  if (shape.size() > kMaxRank) {
    throw Error("a tensor of rank " + std::to_string(shape.size()) + " is past the limit of " +
                std::to_string(kMaxRank));
  }
  std::int64_t elements = 1;
  bool empty = false;
  for (const std::int64_t size : shape) {
    if (size < 0) throw Error(describe(dtype, shape) + " has a negative dimension");
    empty = empty || size == 0;
    if (__builtin_mul_overflow(elements, greater<std::int64_t>(size, 1), &elements) ||
        elements > kMaxElements) {
      throw Error(describe(dtype, shape) + " is past the limit of 2^40 elements");
    }
  }
  const std::size_t bytes = static_cast<std::size_t>(elements) * size_of(dtype);
  return empty ? 0 : bytes;
}

std::string name_of(Device device) {
  return device.is_cuda() ? "cuda:" + std::to_string(device.index) : "cpu";
}

}  // namespace widelane
