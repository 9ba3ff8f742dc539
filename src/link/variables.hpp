// The link's environment variables.
#pragma once

#include <cstdlib>
#include <optional>
#include <string>

#include "core/units.hpp"

namespace widelane {

/// A size such as "8GiB", or nothing if the variable is unset or empty.
inline std::optional<std::size_t> bytes_in_variable(const char* name) {
  const char* text = std::getenv(name);
  if (text == nullptr || *text == '\0') return {};
  try {
    return parse_bytes(text);
  } catch (const Error& error) {
    throw Error(name + (": " + std::string(error.what())));
  }
}

inline bool is_debugging() {
  static const char* const kText = std::getenv("WIDELANE_DEBUG");
  return kText != nullptr && *kText != '\0' && std::string_view(kText) != "0";
}

}  // namespace widelane
