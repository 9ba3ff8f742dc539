#include "format/tensor_entry.hpp"

#include "format/errors.hpp"
#include "format/limits.hpp"

namespace widelane::files {

std::string TensorEntry::type_name() const {
  return foreign_type.empty() ? std::string(name_of(dtype)) : foreign_type;
}

Shape TensorEntry::coded_shape() const {
  const std::uint64_t count = element_count(shape);
  if (count * size_of(dtype) == bytes) return shape;
  // With one row for each item, each byte of the item is a channel and gets its own statistics.
  if (count > 0 && bytes % count == 0) {
    return {static_cast<std::int64_t>(count), static_cast<std::int64_t>(bytes / count)};
  }
  return {static_cast<std::int64_t>(bytes)};
}

std::uint64_t element_count(const Shape& shape) {
  check_limit("dimensions", shape.size(), kMaxRank);
  std::int64_t product = 1;
  bool empty = false;
  for (const std::int64_t size : shape) {
    if (size < 0) throw FormatError("the shape has a negative dimension");
    if (size > kMaxElements / product) {
      throw FormatError("the shape overflows the limit of 2^40 elements");
    }
    empty = empty || size == 0;
    if (size > 0) product *= size;
  }
  return empty ? 0 : static_cast<std::uint64_t>(product);
}

}  // namespace widelane::files
