// Quantities and names as people type and read them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "widelane/units.hpp"

namespace widelane {

/// Returns the text in lower case, without leading or trailing spaces.
std::string fold_case(std::string_view text);

// These three refuse zero, and what is negative.

/// Parses "12.5GB/s" or "100Gbps" into bytes a second. Refuses what could be either bits or bytes.
double parse_rate(std::string_view text);
/// Parses "8192" or "8,192". As with context lengths, "32k" is 32 * 1,024, and "1M" is 1,024 *
/// 1,024.
std::int64_t parse_count(std::string_view text);
double parse_number(std::string_view text);

/// Three digits and a decimal prefix, such as "12.5 GB/s" or "40 us".
std::string format_quantity(double value, std::string_view unit);
inline std::string format_rate(double rate) { return format_quantity(rate, "B/s"); }
inline std::string format_seconds(double seconds) { return format_quantity(seconds, "s"); }
/// format_bytes() for a modelled size, which may be too large for an integer.
inline std::string format_size(double bytes) {
  return format_bytes(static_cast<std::size_t>(std::min(bytes, 0x1p63)));
}
/// Formats three significant digits, or all those before the point if there are more.
std::string format_number(double value);

using Table = std::vector<std::vector<std::string>>;
/// Lays the rows out in aligned columns.
std::string format_table(const Table& table);

/// Lists the three names with the smallest edit distance, for a "did you mean" message.
std::string nearest_names(std::string_view name, std::vector<std::string> names);

}  // namespace widelane
