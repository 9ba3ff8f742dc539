// Where the tensors lie in a member.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "files/archive.hpp"
#include "format/tensor_entry.hpp"

namespace widelane::files {

struct Layout {
  /// The member's first bytes, as written.
  std::string header;
  /// Sorted by offset. They follow the header and one another without a gap, but may stop short of
  /// the member's end.
  std::vector<TensorEntry> tensors;
};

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
