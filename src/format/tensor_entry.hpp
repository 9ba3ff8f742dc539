// One tensor, as a file describes it.
#pragma once

#include <cstdint>
#include <string>

#include "widelane/tensor.hpp"

namespace widelane::files {

struct TensorEntry {
  std::string name{};
  /// The file's own name for a type that Widelane does not model; otherwise empty.
  std::string foreign_type{};
  Shape shape{};
  /// The offset of its data from the start of the archive member.
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
  /// For a type that Widelane does not model, this is the dtype as which its bytes are best coded.
  DType dtype = DType::kUInt8;
  bool big_endian = false;
  bool fortran_order = false;

  [[nodiscard]] std::string type_name() const;
  /// The shape in units of `dtype`: `shape`, unless a foreign item has another size.
  [[nodiscard]] Shape coded_shape() const;
};

/// The number of elements in a shape read from a file. Throws a FormatError if the shape exceeds
/// the library's limits.
std::uint64_t element_count(const Shape& shape);

}  // namespace widelane::files
