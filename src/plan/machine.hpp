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

/// For a host that has not been probed. Servers' Xeons took between this and twice as long.
inline constexpr double kAssumedPythonLayerSeconds = 700e-6;

struct Link {
  enum class Kind { kNetwork, kPcie, kNvlink, kDisk };

  std::string name;
  Kind kind = Kind::kNetwork;
  /// The bandwidth in one direction.
  double bytes_per_second = 0;
  double latency_seconds = 0;
  std::string origin = kDatasheet;
  /// Of PCIe that is given by its name. Both are 0 for other links.
  int generation = 0;
  int lanes = 0;
  /// The bandwidth in each direction while both are busy, or 0 if it has not been measured.
  double duplex_bytes_per_second = 0;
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

struct Card {
  Processor processor;
  /// The best link to the host that it can have. A CPU has none.
  std::optional<Link> pcie{};
  /// The link that it has in this machine.
  std::optional<Link> slot{};
};

struct Machine {
  std::string name;
  /// What the model runs on, in CUDA's order: the CPU alone, if there is no GPU.
  std::vector<Card> cards{};
  Processor cpu{};
  /// What the host takes to launch one Llama layer under transformers. All of Python's times are
  /// counted in this unit.
  double python_layer_seconds = kAssumedPythonLayerSeconds;
  /// A desktop's cards divide 16 lanes among them.
  bool is_desktop = false;
  /// The PCIe paths between the host and the GPUs. If there are fewer than GPUs, they are shared.
  int uplinks = 1;
  /// NVLink, or what a probe has measured. Without it, the cards meet through the host.
  std::optional<Link> between_gpus{};
  int nics = 1;
  std::optional<Link> network{};
  std::optional<Link> disk{};
  /// The codec speeds that a probe has measured on the first card.
  std::vector<CodecCost> codecs{};

  [[nodiscard]] int gpus() const { return static_cast<int>(cards.size()); }
  /// The least of the cards' figures. It sets the pace when they share work evenly.
  [[nodiscard]] Processor weakest() const;
  [[nodiscard]] std::optional<Link> slowest_slot() const;
  /// Keeps the first `count` cards, or adds more like the last, and shares a desktop's lanes anew.
  void resize(int count);
  /// Puts every card in a slot that is as fast as `link`, as far as the card can use it.
  void use_slots(const Link& link);
};

inline constexpr int kMostDevices = 4096;

// Names match in any case, with or without spaces and hyphens. The error for an unknown name lists
// the nearest known ones.

/// Whether `name` is another way to write the name of a known card.
bool is_card(std::string_view name, std::string_view known);
/// A machine with these cards, such as "RTX 4090", "2x3060" or "4090+3060", or with none for "cpu".
Machine machine_with(std::string_view cards);
/// A preset, a list of cards, or a file that `probe` wrote.
Machine machine_named(const std::string& name_or_path);
/// A link given by its name, such as "PCIe 4 x8", or by its rate.
Link link_named(std::string_view text);
Link pcie_link(int generation, int lanes);

/// The latency inside a machine. It is assumed, since no datasheet gives what software sees.
inline constexpr double kLocalLatency = 10e-6;

/// A codec's ratio and speed on 16-bit KV or activations. The ratios of `bounded` and `video`
/// depend on the data, and are left at 0. Throws for a codec that the planner has no figures for.
CodecCost cost_of(const Codec& codec, DType dtype, const Machine& machine, const Processor& coder);

Machine read_machine(const std::filesystem::path& path);
Json::Members describe(const Machine& machine);

}  // namespace widelane::planning
