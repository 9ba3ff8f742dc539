#include "core/units.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <optional>
#include <span>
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

namespace {

using Unit = std::pair<std::string_view, double>;

constexpr auto kByteUnits = std::to_array<Unit>({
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

/// Returns nothing unless the text is a number that is not negative, with one of the units, and its
/// value is below 2^62.
std::optional<double> quantity_in(std::string_view text, std::span<const Unit> units) {
  const std::string folded = fold_case(text);
  double number = 0;
  const auto parsed = std::from_chars(folded.data(), folded.data() + folded.size(), number);
  const std::string unit = fold_case(parsed.ptr);
  for (const auto& [name, factor] : units) {
    if (parsed.ec == std::errc{} && name == unit && number >= 0 && number * factor < 0x1p62) {
      return number * factor;
    }
  }
  return {};
}

double above_zero(std::optional<double> value, std::string_view text, const char* expected) {
  constexpr double kLeast = 1e-12;
  if (value && *value >= kLeast) return *value;
  throw Error("'" + std::string(text) + "' is not " + expected);
}

/// "8Gb" means bits, but "8gb" in all lower case is usually a casual spelling of bytes.
bool has_small_b_after_capital(std::string_view text) {
  return text.find('b') != std::string_view::npos &&
         text.find_first_of("KMGT") != std::string_view::npos;
}

std::size_t edits_between(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::size_t parse_bytes(std::string_view text) {
  const auto bytes = quantity_in(text, kByteUnits);
  if (bytes && !has_small_b_after_capital(text)) return static_cast<std::size_t>(*bytes);
  throw Error("'" + std::string(text) + "' is not a size in bytes; write it like 8GiB or 500MB");
}

double parse_rate(std::string_view text) {
  const std::string folded = fold_case(text);
  const bool has_capital_b = text.find('B') != std::string_view::npos;
  const bool shouts = text.find("PS") != std::string_view::npos;
  // The number of bits that each unit stands for, or 0 if its spelling is ambiguous.
  const auto endings = std::to_array<Unit>({
      {"bit/s", 1},
      {"bits/s", 1},
      {"bit", 1},
      {"be", 1},
      {"bps", !has_capital_b ? 1 : (shouts ? 0 : 8)},
      {"b/s", has_capital_b ? 8 : (has_small_b_after_capital(text) ? 1 : 0)},
  });
  std::optional<double> rate;
  for (const auto& [ending, bits] : endings) {
    if (!folded.ends_with(ending)) continue;
    rate = quantity_in(folded.substr(0, folded.size() - ending.size() + 1), kByteUnits);
    if (rate) *rate *= bits / 8;
  }
  return above_zero(rate, text,
                    "a rate above 0 that is plainly bits or bytes; write it like 100Gbps or "
                    "12.5GB/s");
}

double parse_seconds(std::string_view text) {
  constexpr auto kUnits = std::to_array<Unit>({
      {"us", 1e-6},
      {"\u00b5s", 1e-6},
      {"ms", 1e-3},
      {"s", 1},
      {"min", 60},
      {"h", 3600},
      {"d", 86400},
  });
  return above_zero(quantity_in(text, kUnits), text, "a time above 0; write it like 50ms or 2s");
}

std::int64_t parse_count(std::string_view text) {
  constexpr auto kUnits = std::to_array<Unit>({{"", 1}, {"k", 0x1p10}, {"m", 0x1p20}});
  std::string digits = fold_case(text);
  for (std::size_t end = digits.size(); end > 4 && digits[end - 4] == ','; end -= 4) {
    digits.erase(end - 4, 1);
  }
  auto count = quantity_in(digits, kUnits);
  // "8.000" is eight thousand to many people.
  const bool has_point = digits.find('.') != std::string::npos && digits.back() <= '9';
  if (count && (*count != std::floor(*count) || has_point)) count.reset();
  return std::llround(above_zero(count, text, "a whole number above 0, such as 4096 or 32k"));
}

double parse_number(std::string_view text) {
  constexpr auto kNone = std::to_array<Unit>({{"", 1}});
  return above_zero(quantity_in(text, kNone), text, "a number above 0");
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

std::string format_number(double value) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), value >= 100 && value < 1e15 ? "%.0f" : "%.3g", value);
  return text.data();
}

std::string format_quantity(double value, std::string_view unit) {
  constexpr std::array kPrefixes{"n", "u", "m", "", "k", "M", "G", "T", "P"};
  const double power = value > 0 ? std::floor(std::log10(value) / 3) : 0;
  const auto index = static_cast<int>(std::clamp(power, -3.0, unit == "s" ? 0.0 : 5.0));
  return format_number(value / std::pow(1e3, index)) + " " + kPrefixes.at(index + 3) +
         std::string(unit);
}

std::string format_table(const Table& table) {
  std::vector<std::size_t> widths;
  for (const auto& row : table) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : table) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      line += row[i] + std::string(widths[i] - row[i].size() + 2, ' ');
    }
    std::ranges::replace(line, '\n', ' ');  // A name from a file must not forge a row.
    text += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
  }
  return text;
}

std::string nearest_names(std::string_view name, std::vector<std::string> names) {
  const std::string wanted = fold_case(name.substr(0, 64));
  std::ranges::stable_sort(
      names, {}, [&](const std::string& each) { return edits_between(wanted, fold_case(each)); });
  std::string list;
  for (std::size_t i = 0; i < std::min<std::size_t>(names.size(), 3); ++i) {
    list += (i > 0 ? ", " : "") + names[i];
  }
  return list;
}

}  // namespace widelane
