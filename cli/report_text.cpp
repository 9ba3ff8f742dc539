#include <algorithm>
#include <array>
#include <ostream>

#include "core/units.hpp"
#include "report.hpp"
#include "terminal.hpp"

namespace widelane::cli {
namespace {

constexpr std::size_t kColumns = 7;
constexpr std::size_t kFirstNumberColumn = 4;
/// One long name should push only its own row out of line.
constexpr std::size_t kWidestColumn = 72;

using Cells = std::array<std::string, kColumns>;

Cells cells_of(const Row& row) {
  std::string shape;
  for (const std::int64_t size : row.tensor.shape) {
    shape += (shape.empty() ? "" : ", ") + std::to_string(size);
  }
  return {printable(row.tensor.name),
          row.codec,
          printable(row.tensor.type_name()),
          "[" + shape + "]",
          std::to_string(row.tensor.bytes),
          std::to_string(row.packed_bytes),
          two_decimals(ratio(row.tensor.bytes, row.packed_bytes))};
}

std::size_t characters_in(const std::string& text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

}  // namespace

std::string sizes_of(const files::Report& report) {
  if (!report.codec) return format_bytes(report.original_bytes);
  return format_bytes(report.original_bytes) + " -> " + format_bytes(report.packed_bytes) +
         ", ratio " + two_decimals(ratio(report.original_bytes, report.packed_bytes)) + " (" +
         report.codec->spec() + ")";
}

std::string count_of(std::size_t count, const std::string& noun) {
  return std::to_string(count) + " " + noun + (count == 1 ? "" : "s");
}

std::size_t tensor_count(const files::Report& report) {
  std::size_t count = 0;
  for (const files::MemberReport& member : report.members) count += member.tensors.size();
  return count;
}

// The cells are made twice rather than kept, since there may be a million rows.
void print_table(std::ostream& out, const files::Report& report) {
  const Cells titles{"tensor", "codec", "dtype", "shape", "bytes", "packed", "ratio"};
  std::array<std::size_t, kColumns> widths{};
  const auto measure = [&](const Cells& cells) {
    for (std::size_t i = 0; i < kColumns; ++i) {
      widths[i] = std::max(widths[i], std::min(characters_in(cells[i]), kWidestColumn));
    }
  };
  const auto print = [&](const Cells& cells) {
    std::string line;
    for (std::size_t i = 0; i < kColumns; ++i) {
      const std::string padding(widths[i] - std::min(characters_in(cells[i]), widths[i]), ' ');
      line += i < kFirstNumberColumn ? cells[i] + padding : padding + cells[i];
      line += i + 1 < kColumns ? "  " : "\n";
    }
    out << line;
  };
  measure(titles);
  for_each_row(report, [&](const Row& row) { measure(cells_of(row)); });
  print(titles);
  for_each_row(report, [&](const Row& row) { print(cells_of(row)); });
}

}  // namespace widelane::cli
