// Processors, links and codecs, each with where its figures come from.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/json.hpp"
#include "plan/roofline.hpp"
#include "widelane/codec.hpp"

namespace widelane::planning {

inline constexpr const char* kDatasheet = "datasheet";
inline constexpr const char* kMeasured = "measured";
inline constexpr const char* kGiven = "given";
inline constexpr const char* kAssumed = "assumed";
inline constexpr const char* kModelled = "modelled";

struct Link {
  enum class Kind { kNetwork, kPcie, kNvlink, kDisk };

  std::string name;
  Kind kind = Kind::kNetwork;
  /// One way.
  double bytes_per_second = 0;
  double latency_seconds = 0;
  std::string origin = kDatasheet;
};

struct Processor {
  std::string name;
  Roofline roofline{};
  double memory_bytes = 0;
  /// 0 for a CPU.
  int multiprocessors = 0;
  std::string origin = kDatasheet;
  /// By codec: the bytes of 16-bit KV that Widelane attends over a second, with four queries a
  /// head.
  std::map<std::string, double> attention{};
};

struct CodecCost {
  std::string spec;
  double ratio = 1;
  /// In the tensor's bytes, on one processor.
  double encode_bytes_per_second = std::numeric_limits<double>::infinity();
  double decode_bytes_per_second = std::numeric_limits<double>::infinity();
  /// What one end adds to a transfer, however small.
  double latency_seconds = 0;
  std::string origin = kModelled;
};

struct Machine {
  std::string name;
  /// What the model runs on: the CPU, if there is no GPU.
  Processor gpu{};
  int gpus = 1;
  Processor cpu{};
  /// Paths between the host and the GPUs. Fewer than the GPUs are shared.
  int uplinks = 1;
  std::optional<Link> to_gpu{};
  std::optional<Link> between_gpus{};
  int nics = 1;
  std::optional<Link> network{};
  std::optional<Link> disk{};
  /// Measured, on `gpu`.
  std::vector<CodecCost> codecs{};
};

// Names match in any case, with or without spaces and hyphens. An unknown one lists the nearest.

/// One such card, or "cpu".
Machine machine_with(std::string_view gpu);
/// A preset, or a file that `probe` wrote.
Machine machine_named(const std::string& name_or_path);
/// A link's name, or its rate.
Link link_named(std::string_view text);

/// On 16-bit KV or activations. `bounded` and `video` have no ratio, which is left at 0.
CodecCost cost_of(const Codec& codec, DType dtype, const Machine& machine);

Machine read_machine(const std::filesystem::path& path);
Json::Members describe(const Machine& machine);

}  // namespace widelane::planning
