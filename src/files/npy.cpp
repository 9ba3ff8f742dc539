#include "files/npy.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "files/fields.hpp"
#include "files/python_literal.hpp"
#include "format/errors.hpp"
#include "format/limits.hpp"

namespace widelane::files {
namespace {

using Type = Literal::Type;

/// The limit that numpy sets.
constexpr std::uint64_t kMaxItemBytes = INT32_MAX;

constexpr auto kDTypes = std::to_array<std::pair<std::string_view, DType>>({
    {"b1", DType::kBool},
    {"u1", DType::kUInt8},
    {"i1", DType::kInt8},
    {"u2", DType::kUInt16},
    {"i2", DType::kInt16},
    {"u4", DType::kUInt32},
    {"i4", DType::kInt32},
    {"u8", DType::kUInt64},
    {"i8", DType::kInt64},
    {"f2", DType::kFloat16},
    {"f4", DType::kFloat32},
    {"f8", DType::kFloat64},
    {"c8", DType::kComplex64},
    {"c16", DType::kComplex128},
});

std::uint64_t times(std::uint64_t count, std::uint64_t item_bytes) {
  if (item_bytes > kMaxItemBytes || (item_bytes > 0 && count > INT64_MAX / item_bytes)) {
    throw FormatError("the array's size overflows");
  }
  return count * item_bytes;
}

Shape shape_of(const Literal& literal) {
  const auto is_integer = [](const Literal& item) { return item.type == Type::kInteger; };
  if (literal.type != Type::kSequence || !std::ranges::all_of(literal.items, is_integer)) {
    throw FormatError("the npy shape is not a tuple of integers");
  }
  Shape shape;
  for (const Literal& item : literal.items) shape.push_back(item.number);
  return shape;
}

/// "<f4" without its byte order.
std::string_view code_of(std::string_view descr) {
  return descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
}

std::uint64_t scalar_bytes(std::string_view descr) {
  const std::string_view code = code_of(descr);
  if (code.starts_with('O')) {
    throw FormatError(
        "an object array is a pickle, which is never loaded here; convert it with "
        "numpy.save(path, array.astype(numpy.float32)), or to another plain dtype");
  }
  if (code.find_first_of("biufcmMSaUV") == 0) {
    const std::string_view digits = code.substr(1, code.find('[') - 1);
    std::uint32_t count = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), count);
    if (error == std::errc{} && end == digits.data() + digits.size()) {
      return std::uint64_t{count} * (code.front() == 'U' ? 4 : 1);
    }
  }
  throw FormatError("the npy descr " + in_quotes(descr) + " is not a numpy type");
}

/// A structured type is a list of (name, type) and (name, type, shape), its padding included.
std::uint64_t item_bytes(const Literal& descr) {
  if (descr.type == Type::kString) return scalar_bytes(descr.text);
  if (descr.type != Type::kSequence) throw FormatError("the npy descr is not a numpy type");
  std::uint64_t sum = 0;
  for (const Literal& field : descr.items) {
    if (field.type != Type::kSequence || field.items.size() < 2 || field.items.size() > 3) {
      throw FormatError("a field of the npy descr is not a (name, type) tuple");
    }
    const std::uint64_t count =
        field.items.size() == 3 ? element_count(shape_of(field.items[2])) : 1;
    sum = times(1, sum + times(count, item_bytes(field.items[1])));
  }
  return sum;
}

void set_type(TensorEntry& tensor, const Literal& descr, std::optional<DType> opaque_dtype) {
  if (descr.type != Type::kString) {
    tensor.foreign_type = "structured";
    return;
  }
  const std::string_view code = code_of(descr.text);
  const auto* known = std::ranges::find(kDTypes, code, [](const auto& row) { return row.first; });
  if (known != kDTypes.end()) {
    tensor.dtype = known->second;
  } else if (opaque_dtype && code == 'V' + std::to_string(size_of(*opaque_dtype))) {
    tensor.dtype = *opaque_dtype;
  } else {
    tensor.foreign_type = code;
    if (code == "V2") tensor.dtype = DType::kBFloat16;
    if (code.starts_with("M8[") || code.starts_with("m8[")) tensor.dtype = DType::kInt64;
  }
  tensor.big_endian = descr.text.starts_with('>') && size_of(tensor.dtype) > 1;
}

const Literal& field_of(const Literal& dict, std::string_view key) {
  for (std::size_t i = 0; i < dict.items.size(); i += 2) {
    if (dict.items[i].text == key) return dict.items[i + 1];
  }
  throw FormatError("the npy header has no " + in_quotes(key));
}

TensorEntry parse_header(std::string_view text, std::optional<DType> opaque_dtype) {
  const Literal dict = parse_literal(text);
  if (dict.type != Type::kDict) throw FormatError("the npy header is not a dict");
  const Literal& descr = field_of(dict, "descr");
  const Literal& order = field_of(dict, "fortran_order");
  TensorEntry tensor{.shape = shape_of(field_of(dict, "shape"))};
  if (dict.items.size() != 6) throw FormatError("the npy header has an unknown or repeated key");
  if (order.type != Type::kBool) throw FormatError("the npy fortran_order is not True or False");

  tensor.bytes = times(element_count(tensor.shape), item_bytes(descr));
  set_type(tensor, descr, opaque_dtype);
  tensor.fortran_order = order.number != 0 && tensor.coded_shape() == tensor.shape;
  return tensor;
}

}  // namespace

Layout read_npy_layout(Archive& archive, const Member& member, std::optional<DType> opaque_dtype) {
  Layout layout;
  std::string& header = layout.header;
  archive.append_to(header, std::min<std::uint64_t>(member.size, kNpyMagic.size()));
  if (header != kNpyMagic) return layout;

  const auto more = [&](std::size_t count) {
    if (count > member.size - header.size()) {
      throw FormatError("the file is truncated: its npy header runs past the end");
    }
    archive.append_to(header, count);
    return FieldReader(std::string_view(header).substr(header.size() - count));
  };
  FieldReader version = more(2);
  const int major = version.u8();
  const int minor = version.u8();
  if (major < 1 || major > 3 || minor != 0) {
    throw FormatError("npy version " + std::to_string(major) + "." + std::to_string(minor) +
                      " is not 1.0, 2.0 or 3.0");
  }
  const std::size_t length = major == 1 ? more(2).u16() : more(4).u32();
  check_limit("bytes of npy header", length, kMaxNpyHeaderBytes);

  TensorEntry tensor = parse_header(more(length).rest(), opaque_dtype);
  tensor.offset = header.size();
  if (const std::uint64_t present = member.size - tensor.offset; tensor.bytes > present) {
    throw FormatError("the file is truncated: " + std::to_string(tensor.bytes - present) +
                      " bytes of the array are missing");
  }
  tensor.name = member.name.empty() ? "array" : member.name;
  if (tensor.name.ends_with(".npy")) tensor.name.resize(tensor.name.size() - 4);
  layout.tensors.push_back(std::move(tensor));
  return layout;
}

bool may_be_bfloat16(const TensorEntry& tensor) {
  return !tensor.foreign_type.empty() && tensor.dtype == DType::kBFloat16;
}

}  // namespace widelane::files
