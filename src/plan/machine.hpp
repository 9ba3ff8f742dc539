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
  /// The bandwidth in one direction.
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
  /// The measured speed of Widelane's attention for each codec, in bytes of 16-bit KV per second,
  /// with four queries per KV head.
  std::map<std::string, double> attention{};
};

struct CodecCost {
  std::string spec;
  double ratio = 1;
  /// Speeds on one processor, in bytes of the uncompressed tensor.
  double encode_bytes_per_second = std::numeric_limits<double>::infinity();
  double decode_bytes_per_second = std::numeric_limits<double>::infinity();
  /// The fixed time that encoding, or decoding, adds to a transfer of any size.
  double latency_seconds = 0;
  std::string origin = kModelled;
};

struct Machine {
  std::string name;
  /// What the model runs on: the CPU, if there is no GPU.
  Processor gpu{};
  int gpus = 1;
  Processor cpu{};
  /// The PCIe paths between the host and the GPUs. If there are fewer than GPUs, they are shared.
  int uplinks = 1;
  std::optional<Link> to_gpu{};
  std::optional<Link> between_gpus{};
  int nics = 1;
  std::optional<Link> network{};
  std::optional<Link> disk{};
  /// The codec speeds that a probe has measured on `gpu`.
  std::vector<CodecCost> codecs{};
};

// Names match in any case, with or without spaces and hyphens. The error for an unknown name lists
// the nearest known ones.

/// A machine with one card of this name, or with none for "cpu".
Machine machine_with(std::string_view gpu);
/// A preset, or a file that `probe` wrote.
Machine machine_named(const std::string& name_or_path);
/// A link given by its name, such as "PCIe 4 x8", or by its rate.
Link link_named(std::string_view text);

/// A codec's ratio and speed on 16-bit KV or activations. The ratios of `bounded` and `video`
/// depend on the data, and are left at 0. Throws for a codec that the planner has no figures for.
CodecCost cost_of(const Codec& codec, DType dtype, const Machine& machine);

Machine read_machine(const std::filesystem::path& path);
Json::Members describe(const Machine& machine);

}  // namespace widelane::planning
