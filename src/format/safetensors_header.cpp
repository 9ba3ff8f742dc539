#include "format/safetensors_header.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <tuple>
#include <utility>

#include "core/portable.hpp"
#include "format/errors.hpp"
#include "format/json_values.hpp"
#include "format/limits.hpp"

namespace widelane::files {
namespace {

using Type = JsonValue::Type;

constexpr auto kDTypes = std::to_array<std::pair<std::string_view, DType>>({
    {"BOOL", DType::kBool},
    {"U8", DType::kUInt8},
    {"I8", DType::kInt8},
    {"U16", DType::kUInt16},
    {"I16", DType::kInt16},
    {"U32", DType::kUInt32},
    {"I32", DType::kInt32},
    {"U64", DType::kUInt64},
    {"I64", DType::kInt64},
    {"F8_E4M3", DType::kFloat8E4M3},
    {"F8_E5M2", DType::kFloat8E5M2},
    {"F8_E4M3FNUZ", DType::kFloat8E4M3Fnuz},
    {"F8_E5M2FNUZ", DType::kFloat8E5M2Fnuz},
    {"F8_E8M0", DType::kFloat8E8M0},
    {"F16", DType::kFloat16},
    {"BF16", DType::kBFloat16},
    {"F32", DType::kFloat32},
    {"F64", DType::kFloat64},
    {"C64", DType::kComplex64},
});

/// Sets the tensor's type, and returns the bits in an element. That is 0 for an unknown type, whose
/// size cannot be checked.
std::uint64_t set_type(TensorEntry& tensor, const std::string& name) {
  for (const auto& [known, dtype] : kDTypes) {
    if (name != known) continue;
    tensor.dtype = dtype;
    return 8 * size_of(dtype);
  }
  if (name.empty()) throw FormatError("the dtype is empty");
  tensor.foreign_type = name;
  if (name == "F4") return 4;
  return name == "F6_E2M3" || name == "F6_E3M2" ? 6 : 0;
}

/// One tensor's object, gathered from the values inside it.
class Description {
 public:
  explicit Description(std::string_view name) : name_(name) {}

  void take(const JsonValue& value) {
    if (value.depth == 2) {
      list_ = nullptr;
      if (value.key == "dtype") start(dtype_, value, Type::kString) = value.text;
      if (value.key == "shape") list_ = &start(shape_, value, Type::kArray);
      if (value.key == "data_offsets") list_ = &start(offsets_, value, Type::kArray);
    } else if (list_ != nullptr) {
      if (value.type != Type::kCount || value.count > std::uint64_t{INT64_MAX}) {
        fail(
            "its shape and data_offsets must be whole numbers from 0 to 2^63 - 1; this one is "
            "negative, overflows or is no integer");
      }
      if (list_->size() == kMaxRank) fail("it has more than the limit of 64 dimensions");
      list_->push_back(static_cast<std::int64_t>(value.count));
    }
  }

  /// Returns the tensor with an offset that is still relative to the end of the header.
  TensorEntry finish() {
    if (!dtype_) fail("it has no dtype");
    if (!shape_) fail("it has no shape");
    if (!offsets_ || offsets_->size() != 2) fail("it needs two data_offsets");
    const std::int64_t begin = offsets_->front();
    const std::int64_t end = offsets_->back();
    if (end < begin) fail("its data_offsets end before they begin");

    TensorEntry tensor{.name = name_,
                       .shape = *shape_,
                       .offset = static_cast<std::uint64_t>(begin),
                       .bytes = static_cast<std::uint64_t>(end - begin)};
    within("tensor " + in_quotes(name_), [&] {
      const std::uint64_t count = element_count(tensor.shape);
      const std::uint64_t bits = set_type(tensor, *dtype_);
      if (bits == 0 || (count * bits % 8 == 0 && count * bits / 8 == tensor.bytes)) return;
      throw FormatError("its size of " + std::to_string(tensor.bytes) +
                        " bytes disagrees with its shape: " + std::to_string(count) +
                        " values of " + *dtype_);
    });
    return tensor;
  }

 private:
  template <class Field>
  Field& start(std::optional<Field>& field, const JsonValue& value, Type type) const {
    if (field) fail(std::string(value.key) + " is repeated");
    if (value.type != type) {
      fail(std::string(value.key) + (type == Type::kArray ? " is not a list" : " is not a string"));
    }
    return field.emplace();
  }

  [[noreturn]] void fail(const std::string& cause) const {
    throw FormatError("tensor " + in_quotes(name_) + ": " + cause);
  }

  std::string name_;
  std::optional<std::string> dtype_;
  std::optional<Shape> shape_;
  std::optional<Shape> offsets_;
  Shape* list_ = nullptr;
};

std::vector<TensorEntry> parse_header(std::string_view json) {
  std::vector<TensorEntry> tensors;
  std::optional<Description> open;
  bool has_metadata = false;
  const auto close = [&] {
    if (open) tensors.push_back(open->finish());
    open.reset();
    check_limit("tensors", tensors.size(), kMaxTensors);
  };
  for_each_json_value(json, [&](const JsonValue& value) {
    if (value.depth == 0) {
      if (value.type != Type::kObject) throw FormatError("the header is not a JSON object");
    } else if (value.depth == 1) {
      close();
      if (value.key == "__metadata__") {
        if (std::exchange(has_metadata, true)) throw FormatError("__metadata__ is repeated");
      } else if (value.type == Type::kObject) {
        open.emplace(value.key);
      } else {
        throw FormatError("tensor " + in_quotes(value.key) + " is not described by an object");
      }
    } else if (open) {
      open->take(value);
    }
  });
  close();
  return tensors;
}

void refuse_repeated_names(const std::vector<TensorEntry>& tensors) {
  std::vector<std::string_view> names;
  names.reserve(tensors.size());
  for (const TensorEntry& tensor : tensors) names.emplace_back(tensor.name);
  std::ranges::sort(names);
  if (const auto repeat = std::ranges::adjacent_find(names); repeat != names.end()) {
    throw FormatError("the tensor name " + in_quotes(*repeat) + " is repeated");
  }
}

/// Sorts the tensors, checks that they tile the data exactly, and makes their offsets absolute.
void place(std::vector<TensorEntry>& tensors, std::uint64_t header_bytes, std::uint64_t size) {
  std::ranges::sort(tensors, {}, [](const TensorEntry& tensor) {
    return std::tie(tensor.offset, tensor.bytes, tensor.name);
  });
  std::uint64_t end = header_bytes;
  for (TensorEntry& tensor : tensors) {
    tensor.offset += header_bytes;
    if (tensor.offset < end) {
      throw FormatError("tensor " + in_quotes(tensor.name) + " overlaps the one before it");
    }
    if (tensor.offset > end) {
      throw FormatError("there is a gap of " + std::to_string(tensor.offset - end) +
                        " bytes before tensor " + in_quotes(tensor.name));
    }
    end += tensor.bytes;
  }
  if (end > size) {
    throw FormatError("the file is truncated: " + std::to_string(end - size) +
                      " bytes of tensor data are missing");
  }
  if (end < size) {
    throw FormatError(std::to_string(size - end) + " trailing bytes belong to no tensor");
  }
}

}  // namespace

std::uint64_t safetensors_header_bytes(std::string_view start, std::uint64_t size) {
  if (size < kLengthBytes) throw FormatError("the file is truncated within the header's length");
  const auto length = load<std::uint64_t>(start.data());
  check_limit("bytes of safetensors header", length, kMaxJsonBytes);
  if (length > size - kLengthBytes) {
    throw FormatError("the file is truncated: its header of " + std::to_string(length) +
                      " bytes runs past the end");
  }
  return kLengthBytes + length;
}

std::vector<TensorEntry> safetensors_entries(std::string_view header, std::uint64_t size) {
  std::vector<TensorEntry> tensors = parse_header(header.substr(kLengthBytes));
  refuse_repeated_names(tensors);
  place(tensors, header.size(), size);
  return tensors;
}

}  // namespace widelane::files
