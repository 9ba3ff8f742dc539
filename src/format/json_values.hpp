// Reading JSON without building a tree, which for a large header would take gigabytes.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace widelane::files {

struct JsonValue {
  /// kCount is an integer from 0 to 2^64 - 1; kOther is any other number, a boolean or null.
  enum class Type { kObject, kArray, kString, kCount, kOther };

  Type type = Type::kOther;
  /// The depth of nesting, which is 0 for the outermost value.
  int depth = 0;
  /// The value's key, if it is in an object.
  std::string_view key{};
  std::string_view text{};
  std::uint64_t count = 0;
};

/// Calls `visit` on every value in the order written, an object or array before what it holds.
/// Throws a FormatError on bad JSON, and on nesting past kMaxNesting.
void for_each_json_value(std::string_view json, const std::function<void(const JsonValue&)>& visit);

}  // namespace widelane::files
