// What `widelane bench` finds, and how it is printed. docs/cli.md lists the JSON fields.
#pragma once

#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "probe/measure.hpp"
#include "widelane/widelane.hpp"

namespace widelane::cli {

/// One codec's results. Speeds are in GB/s of the uncompressed tensor.
struct BenchRow {
  [[nodiscard]] bool is_video() const { return codec && codec->is_host_driven(); }

  /// None for the plain copy.
  std::optional<Codec> codec;
  double ratio = 1;
  double error = 0;
  double encode = 0;
  double decode = 0;
  /// The transfer speed on each route.
  std::vector<double> transfers{};
  /// For video, the encoder that wrote the sample's frame.
  std::string encoder{};
};

struct BenchRoute {
  Device source, target;
  /// The state of the peer path, if both ends are GPUs.
  std::optional<LinkInfo::Peer> peer{};
};

struct BenchReport {
  /// The input's path, or empty for synthetic data.
  std::string file;
  /// Ratio and error are measured on the first `tensors` of the file's `file_tensors`, which take
  /// `bytes`.
  std::size_t tensors = 0, file_tensors = 0, bytes = 0;
  /// The dtype and shape of the tensor on which speeds are measured.
  std::string sample;
  std::size_t sample_bytes = 0;
  Device device;
  std::string hardware;
  /// The device's PCIe link just after the transfers, if the driver reports it.
  std::optional<probing::Slot> slot;
  /// Set only if a row's codec is video.
  VideoBackEnd video_encoder, video_decoder;
  std::vector<BenchRoute> routes;
  /// The plain copy comes first.
  std::vector<BenchRow> rows;
};

void print_text(std::ostream& out, const BenchReport& report);
void print_json(std::ostream& out, const BenchReport& report);

}  // namespace widelane::cli
