#include <nlohmann/json.hpp>
#include <ostream>
#include <utility>

#include "report.hpp"

namespace widelane::cli {
namespace {

using Json = nlohmann::ordered_json;

/// Plain ASCII, with U+FFFD for bytes that are not UTF-8, as a zip member's name may have.
std::string dump(const Json& value) {
  return value.dump(-1, ' ', true, Json::error_handler_t::replace);
}

}  // namespace

// The lists are written an item at a time: as one tree, a million tensors would take a gigabyte.
void print_json(std::ostream& out, const files::Report& report, JsonParts parts) {
  std::string head = dump({{"kind", report.kind},
                           {"container", report.container},
                           {"codec", report.codec ? report.codec->spec() : "none"},
                           {"bytes", report.original_bytes},
                           {"packed_bytes", report.packed_bytes},
                           {"ratio", ratio(report.original_bytes, report.packed_bytes)},
                           {"verified", parts.verified}});
  head.pop_back();
  if (!report.video_encoder.empty()) head += ",\"video_encoder\":" + dump(report.video_encoder);
  out << head << ",\"members\":[";
  const char* separator = "";
  for (const files::MemberReport& member : report.members) {
    if (!member.name.empty()) out << std::exchange(separator, ",") << dump(member.name);
  }
  if (parts.tensors) {
    out << "],\"tensors\":[";
    separator = "\n";
    for_each_row(report, [&](const Row& row) {
      out << std::exchange(separator, ",\n")
          << dump({{"name", row.tensor.name},
                   {"member", row.member.empty() ? Json() : Json(row.member)},
                   {"codec", row.codec},
                   {"exact", row.exact},
                   {"dtype", row.tensor.type_name()},
                   {"shape", row.tensor.shape},
                   {"bytes", row.tensor.bytes},
                   {"packed_bytes", row.packed_bytes},
                   {"ratio", ratio(row.tensor.bytes, row.packed_bytes)}});
    });
  }
  out << "]}\n";
}

}  // namespace widelane::cli
