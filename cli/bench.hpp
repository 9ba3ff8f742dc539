// What `widelane bench` finds, and how it is printed. docs/benchmarks.md lists the JSON fields.
#pragma once

#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "widelane/widelane.hpp"

namespace widelane::cli {

/// Speeds are gigabytes of the tensor a second.
struct BenchRow {
  [[nodiscard]] bool is_video() const { return codec && codec->is_host_driven(); }

  /// None for the plain copy.
  std::optional<Codec> codec;
  double ratio = 1;
  double error = 0;
  double encode = 0;
  double decode = 0;
  /// One for each route.
  std::vector<double> transfers{};
  /// For video: what wrote the sample's frame.
  std::string encoder{};
};

struct BenchRoute {
  Device source, target;
  /// Between GPUs.
  std::optional<LinkInfo::Peer> peer{};
};

struct BenchReport {
  /// Empty for synthetic data.
  std::string file;
  /// What ratio and error cover, of the file's `file_tensors`.
  std::size_t tensors = 0, file_tensors = 0, bytes = 0;
  /// What speeds are measured on.
  std::string sample;
  std::size_t sample_bytes = 0;
  Device device;
  std::string hardware;
  /// If a row is video.
  VideoBackEnd video_encoder, video_decoder;
  std::vector<BenchRoute> routes;
  /// The plain copy comes first.
  std::vector<BenchRow> rows;
};

void print_text(std::ostream& out, const BenchReport& report);
void print_json(std::ostream& out, const BenchReport& report);

}  // namespace widelane::cli
