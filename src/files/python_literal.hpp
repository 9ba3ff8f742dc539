// The part of Python's literal syntax that npy headers use.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace widelane::files {

struct Literal {
  /// A tuple and a list are both kSequence.
  enum class Type { kNone, kBool, kInteger, kString, kSequence, kDict };

  Type type = Type::kNone;
  /// For kInteger and kBool.
  std::int64_t number = 0;
  /// What is between the quotes. Escapes occur only in field names, and are left as written.
  std::string text{};
  /// For kDict, keys and values in turn.
  std::vector<Literal> items{};
};

/// Throws a FormatError on anything but one literal, and on nesting past kMaxNesting.
Literal parse_literal(std::string_view source);

}  // namespace widelane::files
