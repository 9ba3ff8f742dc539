#include "format/files/layout.hpp"

#include <utility>

#include "format/files/errors.hpp"
#include "format/files/limits.hpp"
#include "format/files/npy.hpp"
#include "format/files/safetensors.hpp"

namespace widelane::files {

std::string TensorEntry::type_name() const {
  return foreign_type.empty() ? std::string(name_of(dtype)) : foreign_type;
}

Shape TensorEntry::coded_shape() const {
  const std::uint64_t count = element_count(shape);
  if (count * size_of(dtype) == bytes) return shape;
  // A row for each item gives each of its bytes statistics of its own.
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

bool Scanner::next() {
  std::optional<Member> member = archive_.next();
  if (!member) return false;
  member_ = std::move(*member);
  check_limit("members", ++members_, kMaxMembers);
  layout_ = {};
  layout_ = within(place(), [&] { return read_layout(); });
  tensors_ += layout_.tensors.size();
  check_limit("tensors", tensors_, kMaxTensors);
  return true;
}

std::string Scanner::place() const { return member_.name.empty() ? "" : in_quotes(member_.name); }

Layout Scanner::read_layout() {
  const Origin& origin = archive_.origin();
  if (origin.container == Container::kNpy || origin.container == Container::kNpz) {
    return read_npy_layout(archive_, member_, origin.opaque_dtype);
  }
  const bool is_index = origin.container == Container::kShards && members_ == 1;
  return is_index ? Layout{} : read_safetensors_layout(archive_, member_.size);
}

}  // namespace widelane::files
