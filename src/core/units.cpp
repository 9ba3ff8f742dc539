#include "core/units.hpp"

#include <array>
#include <charconv>
#include <cstdio>
#include <utility>

#include "widelane/error.hpp"

namespace widelane {

std::string fold_case(std::string_view text) {
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return {};
  std::string folded(text.substr(first, text.find_last_not_of(" \t\r\n") + 1 - first));
  for (char& letter : folded) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return folded;
}

std::size_t parse_bytes(std::string_view text) {
  constexpr auto kUnits = std::to_array<std::pair<std::string_view, double>>({
      {"b", 1},
      {"kb", 1e3},
      {"mb", 1e6},
      {"gb", 1e9},
      {"tb", 1e12},
      {"kib", 0x1p10},
      {"mib", 0x1p20},
      {"gib", 0x1p30},
      {"tib", 0x1p40},
  });
  const std::string folded = fold_case(text);
  double number = 0;
  const auto parsed = std::from_chars(folded.data(), folded.data() + folded.size(), number);
  const std::string unit = fold_case(parsed.ptr);
  // "8Gb" is bits; an all-lower-case "8gb" is just how people type.
  const bool bits = text.find('b') != std::string_view::npos &&
                    text.find_first_of("KMGT") != std::string_view::npos;
  for (const auto& [name, factor] : kUnits) {
    if (parsed.ec == std::errc{} && name == unit && !bits && number >= 0 &&
        number * factor < 0x1p62) {
      return static_cast<std::size_t>(number * factor);
    }
  }
  throw Error("'" + std::string(text) + "' is not a size in bytes; write it like 8GiB or 500MB");
}

std::string format_bytes(std::size_t bytes) {
  constexpr std::array kNames{"B", "KiB", "MiB", "GiB", "TiB"};
  auto value = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kNames.size(); ++unit) value /= 1024;
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.4g %s", value, kNames[unit]);
  return text.data();
}

}  // namespace widelane
