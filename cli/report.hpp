// Printing what a file holds. docs/cli.md lists the JSON fields.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <string>

#include "files/report.hpp"

namespace widelane::cli {

/// One tensor of a report.
struct Row {
  const std::string& member;
  const files::TensorEntry& tensor;
  /// "none" if the file is not coded.
  std::string codec;
  std::uint64_t packed_bytes;
  bool exact;
};

template <class Visit>
void for_each_row(const files::Report& report, Visit&& visit) {
  for (const files::MemberReport& member : report.members) {
    for (std::size_t i = 0; i < member.tensors.size(); ++i) {
      const files::TensorEntry& tensor = member.tensors[i];
      if (!report.codec) {
        visit(Row{member.name, tensor, "none", tensor.bytes, true});
        continue;
      }
      const files::TensorCost& cost = member.costs[i];
      const Codec codec = cost.lossy || !report.codec->is_lossy() ? *report.codec : Codec{};
      visit(Row{member.name, tensor, codec.spec(), cost.packed_bytes, !cost.lossy});
    }
  }
}

/// The compression ratio, or 1 for an empty tensor.
inline double ratio(std::uint64_t bytes, std::uint64_t packed_bytes) {
  return packed_bytes == 0 ? 1 : static_cast<double>(bytes) / static_cast<double>(packed_bytes);
}

/// "8.44 MiB -> 5.57 MiB, ratio 1.52 (lossless)", or just the size of a file that is not coded.
std::string sizes_of(const files::Report& report);
/// "1 tensor", "60 tensors".
std::string count_of(std::size_t count, const std::string& noun);
std::size_t tensor_count(const files::Report& report);

void print_table(std::ostream& out, const files::Report& report);

struct JsonParts {
  bool tensors = true;
  bool verified = false;
};

void print_json(std::ostream& out, const files::Report& report, JsonParts parts);

}  // namespace widelane::cli
