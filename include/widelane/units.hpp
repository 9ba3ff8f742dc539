// Sizes and times in the notation of Widelane's options, tiers and messages.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "widelane/error.hpp"

namespace widelane {

/// Parses a size such as "8GiB", "1.5 GB" or "4096B". Throws Error for bits, and for a number
/// without a unit.
WIDELANE_API std::size_t parse_bytes(std::string_view text);
/// Formats a size in binary units, such as "1.5 GiB".
WIDELANE_API std::string format_bytes(std::size_t bytes);
/// Parses a time such as "50ms", "1.5 s", "10min", "2h" or "7d". Throws Error unless it is above 0.
WIDELANE_API double parse_seconds(std::string_view text);

}  // namespace widelane
