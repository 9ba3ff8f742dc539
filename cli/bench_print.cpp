#include <array>
#include <cmath>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <ostream>

#include "bench.hpp"
#include "core/units.hpp"
#include "report.hpp"
#include "terminal.hpp"

namespace widelane::cli {
namespace {

struct PeerWords {
  const char* key;
  const char* sentence;
};

const PeerWords& words_for(LinkInfo::Peer peer) {
  static constexpr std::array<PeerWords, 4> kWords{
      {{"unavailable", "through host memory; there is no peer path"},
       {"corrupts", "through host memory; THE PEER PATH CORRUPTS DATA"},
       {"slower", "through host memory; the peer path is slower"},
       {"used", "over the peer path"}}};
  return kWords.at(static_cast<std::size_t>(peer));
}

std::string name_of(const BenchRoute& route) {
  return name_of(route.source) + " -> " + name_of(route.target);
}
std::string name_of(const BenchRow& row) { return row.codec ? row.codec->spec() : "plain copy"; }

void print_heading(std::ostream& out, const BenchReport& report) {
  out << "Data:   ";
  if (report.file.empty()) {
    out << "synthetic; name a file to measure real tensors\n";
  } else {
    out << printable(report.file) << ", ";
    if (report.tensors < report.file_tensors) out << "the first " << report.tensors << " of ";
    out << count_of(report.file_tensors, "tensor") << ", " << format_bytes(report.bytes) << '\n';
  }
  out << "Device: "
      << (report.device.is_cuda()
              ? name_of(report.device) + ", " + report.hardware + ", over PCIe"
              : "the CPU, " + report.hardware + "; no GPU is used, so nothing crosses PCIe")
      << "\nSpeeds: GB/s of " << report.sample << " (" << format_bytes(report.sample_bytes)
      << "), median; every result was checked\n\n";
}

/// The link speed, in GB/s, at which coding at `speeds`, one step after the other, takes as long as
/// it saves.
double break_even(const BenchRow& row, std::initializer_list<double> speeds) {
  double seconds = 0;
  for (const double speed : speeds) seconds += 1 / speed;
  return std::max(1 - 1 / row.ratio, 0.0) / seconds;
}

void print_back_end(std::ostream& out, const char* job, const std::string& used,
                    const VideoBackEnd& back_end) {
  out << "  " << job << " by " << (used.empty() ? "no engine, as every row is exact" : used);
  if (used == back_end.name && back_end.engines > 0)
    out << ", " << count_of(back_end.engines, "engine");
  if (!back_end.obstacle.empty()) out << ": " << back_end.obstacle;
  out << '\n';
}

void print_video(std::ostream& out, const BenchReport& report, const BenchRow& row) {
  const auto megabits = [](double gigabytes) {
    return std::to_string(std::lround(8000 * gigabytes));
  };
  out << '\n' << name_of(row) << '\n';
  print_back_end(out, "encoded", row.encoder, report.video_encoder);
  print_back_end(out, "decoded", report.video_decoder.name, report.video_decoder);
  out << "  beats a raw copy on a link below "
      << megabits(break_even(row, {row.encode, row.decode})) << " Mbit/s, or "
      << megabits(break_even(row, {row.decode}))
      << " for a stored frame (modelled from these speeds)\n";
}

}  // namespace

void print_text(std::ostream& out, const BenchReport& report) {
  constexpr int kName = 10;
  constexpr int kNumber = 9;
  constexpr int kRoute = 19;
  print_heading(out, report);
  out << std::left << std::setw(kName) << "codec" << std::right;
  for (const char* title : {"ratio", "error", "encode", "decode"})
    out << std::setw(kNumber) << title;
  for (const BenchRoute& route : report.routes) out << std::setw(kRoute) << name_of(route);
  out << '\n';
  for (const BenchRow& row : report.rows) {
    const bool lossy = row.codec && row.codec->is_lossy();
    out << std::left << std::setw(kName) << name_of(row) << std::right;
    for (const std::string& cell :
         {two_decimals(row.ratio), lossy ? two_decimals(100 * row.error) + "%" : "exact",
          two_decimals(row.encode), two_decimals(row.decode)}) {
      out << std::setw(kNumber) << cell;
    }
    for (std::size_t i = 0; i < row.transfers.size(); ++i) {
      const double gain = row.transfers[i] / report.rows[0].transfers[i];
      out << std::setw(kRoute) << two_decimals(row.transfers[i]) + " (" + two_decimals(gain) + "x)";
    }
    out << '\n';
  }
  for (const BenchRoute& route : report.routes) {
    if (route.peer)
      out << name_of(route) << ": verified, " << words_for(*route.peer).sentence << '\n';
  }
  for (const BenchRow& row : report.rows) {
    if (row.is_video()) print_video(out, report, row);
  }
}

void print_json(std::ostream& out, const BenchReport& report) {
  using Json = nlohmann::ordered_json;
  Json routes = Json::array();
  for (const BenchRoute& route : report.routes) {
    routes.push_back({{"source", name_of(route.source)},
                      {"target", name_of(route.target)},
                      {"peer", route.peer ? Json(words_for(*route.peer).key) : Json()}});
  }
  Json rows = Json::array();
  for (const BenchRow& row : report.rows) {
    rows.push_back({{"codec", row.codec ? row.codec->spec() : "copy"},
                    {"ratio", row.ratio},
                    {"error", row.error},
                    {"encode_gb_per_s", row.encode},
                    {"decode_gb_per_s", row.decode},
                    {"transfer_gb_per_s", row.transfers}});
    if (!row.is_video()) continue;
    rows.back().update({{"encoder", row.encoder},
                        {"decoder", report.video_decoder.name},
                        {"break_even_gb_per_s", break_even(row, {row.encode, row.decode})},
                        {"stored_break_even_gb_per_s", break_even(row, {row.decode})}});
  }
  Json slot;
  if (report.slot) {
    slot = {{"generation", report.slot->generation},
            {"width", report.slot->width},
            {"best_generation", report.slot->best_generation},
            {"best_width", report.slot->best_width}};
  }
  const Json json{{"file", report.file.empty() ? Json() : Json(report.file)},
                  {"tensors", report.tensors},
                  {"bytes", report.bytes},
                  {"sample", report.sample},
                  {"sample_bytes", report.sample_bytes},
                  {"device", name_of(report.device)},
                  {"hardware", report.hardware},
                  {"slot", slot},
                  {"routes", routes},
                  {"codecs", rows}};
  out << json.dump(-1, ' ', true, Json::error_handler_t::replace) << '\n';
}

}  // namespace widelane::cli
