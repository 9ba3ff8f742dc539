// Quantities and names as people type and read them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "widelane/units.hpp"

namespace widelane {

/// In lower case, without the spaces around it.
std::string fold_case(std::string_view text);

// These three refuse zero, and what is negative.

/// Bytes a second, from "12.5GB/s" or "100Gbps". Refuses what could be either bits or bytes.
double parse_rate(std::string_view text);
/// From "8192" or "8,192". "32k" is 32 * 1,024, as for contexts, and "1M" 1,024 times that.
std::int64_t parse_count(std::string_view text);
double parse_number(std::string_view text);

/// Three digits and a decimal prefix, such as "12.5 GB/s" or "40 us".
std::string format_quantity(double value, std::string_view unit);
inline std::string format_rate(double rate) { return format_quantity(rate, "B/s"); }
/// Three digits, or all those before the point.
std::string format_number(double value);

using Table = std::vector<std::vector<std::string>>;
/// In aligned columns.
std::string format_table(const Table& table);

/// The three names that are fewest edits away, in a list.
std::string nearest_names(std::string_view name, std::vector<std::string> names);

}  // namespace widelane
