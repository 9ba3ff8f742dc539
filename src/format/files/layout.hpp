// Where the tensors lie in a member.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "format/files/archive.hpp"
#include "widelane/tensor.hpp"

namespace widelane::files {

struct TensorEntry {
  std::string name{};
  /// The file's own name for a type that Widelane does not model; otherwise empty.
  std::string foreign_type{};
  Shape shape{};
  /// From the start of the member.
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
  /// For a foreign type, only what its bytes are best coded as.
  DType dtype = DType::kUInt8;
  bool big_endian = false;
  bool fortran_order = false;

  [[nodiscard]] std::string type_name() const;
  /// The shape in units of `dtype`: `shape`, unless a foreign item has another size.
  [[nodiscard]] Shape coded_shape() const;
};

struct Layout {
  /// The member's first bytes, as written.
  std::string header;
  /// By offset. They follow the header and one another without a gap, but may stop short of the
  /// end.
  std::vector<TensorEntry> tensors;
};

/// Elements in a shape read from a file. Throws a FormatError if it is past the library's limits.
std::uint64_t element_count(const Shape& shape);

/// Goes through an archive, reading and checking each member's header.
class Scanner {
 public:
  explicit Scanner(Archive& archive) : archive_(archive) {}

  /// Leaves the archive just after the next member's header. False when there is none.
  bool next();

  [[nodiscard]] const Member& member() const { return member_; }
  [[nodiscard]] Layout& layout() { return layout_; }
  /// Names the member for a message; empty for a lone file.
  [[nodiscard]] std::string place() const;

 private:
  Layout read_layout();

  Archive& archive_;
  Member member_;
  Layout layout_;
  std::size_t members_ = 0;
  std::size_t tensors_ = 0;
};

}  // namespace widelane::files
