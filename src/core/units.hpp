// Quantities and names as people type and read them.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace widelane {

/// In lower case, without the spaces around it.
std::string fold_case(std::string_view text);

/// Takes "8GiB", "1.5 GB" or "4096B". Refuses bits, and a number without a unit.
std::size_t parse_bytes(std::string_view text);

/// Such as "1.5 GiB".
std::string format_bytes(std::size_t bytes);

}  // namespace widelane
