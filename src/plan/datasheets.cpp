// docs/planning.md says where these figures come from.
#include <algorithm>
#include <array>
#include <cctype>

#include "core/units.hpp"
#include "plan/machine.hpp"

namespace widelane::planning {
namespace {

using Kind = Link::Kind;

struct Card {
  const char* name;
  /// Dense TFLOP/s, with 16-bit inputs and 32-bit accumulation.
  double tflops;
  double gigabytes_per_second;
  double gibibytes;
  int multiprocessors;
  const char* pcie;
  const char* nvlink = nullptr;
};

// The H200's "141 GB" are 140 GiB. On the other cards a GB is a GiB.
constexpr auto kCards = std::to_array<Card>({
    {"T4", 65, 320, 16, 40, "PCIe 3"},
    {"A100", 312, 2039, 80, 108, "PCIe 4", "NVLink 3"},
    {"A100 40GB", 312, 1555, 40, 108, "PCIe 4", "NVLink 3"},
    {"H100", 989.5, 3350, 80, 132, "PCIe 5", "NVLink 4"},
    {"H200", 989.5, 4800, 140, 132, "PCIe 5", "NVLink 4"},
    {"H20", 148, 4000, 96, 78, "PCIe 5", "NVLink 4"},
    {"L4", 121, 300, 24, 58, "PCIe 4"},
    {"L40S", 362, 864, 48, 142, "PCIe 4"},
    {"RTX 3090", 71, 936, 24, 82, "PCIe 4"},
    {"RTX 4090", 165.2, 1008, 24, 128, "PCIe 4"},
    {"RTX 5090", 209.5, 1792, 32, 170, "PCIe 5"},
});

struct Preset {
  const char* name;
  const char* card;
  int gpus;
  int uplinks;
  /// The link of each uplink if the card does not get all its lanes, or else null.
  const char* pcie;
  int nics;
  const char* network;
};

constexpr auto kPresets = std::to_array<Preset>({
    {"hgx-a100", "A100", 8, 4, nullptr, 8, "200Gbps"},
    {"hgx-h100", "H100", 8, 4, nullptr, 8, "400Gbps"},
    {"hgx-h200", "H200", 8, 4, nullptr, 8, "400Gbps"},
    {"2x4090", "RTX 4090", 2, 2, "PCIe 4 x8", 1, "10Gbps"},
    {"2x5090", "RTX 5090", 2, 2, "PCIe 5 x8", 1, "10Gbps"},
});

// These latencies are assumed, because no datasheet gives the latency that software sees.
constexpr double kLocalLatency = 10e-6;
constexpr double kNetworkLatency = 50e-6;
constexpr double kDiskLatency = 100e-6;

std::vector<Link> links() {
  std::vector<Link> all{
      {"NVLink 3", Kind::kNvlink, 300e9, kLocalLatency},
      {"NVLink 4", Kind::kNvlink, 450e9, kLocalLatency},
      {"NVLink", Kind::kNvlink, 450e9, kLocalLatency},
      {"InfiniBand HDR", Kind::kNetwork, 25e9, kLocalLatency},
      {"InfiniBand NDR", Kind::kNetwork, 50e9, kLocalLatency},
      {"SATA", Kind::kDisk, 0.6e9, kDiskLatency},
      {"NVMe", Kind::kDisk, 7e9, kDiskLatency, kAssumed},
  };
  for (int generation = 3; generation <= 5; ++generation) {
    const double lane = (1 << generation) * 1e9 / 8 * 128 / 130;
    const std::string name = "PCIe " + std::to_string(generation);
    all.push_back({name, Kind::kPcie, 16 * lane, kLocalLatency});
    for (const int lanes : {16, 8, 4, 2, 1}) {
      all.push_back(
          {name + " x" + std::to_string(lanes), Kind::kPcie, lanes * lane, kLocalLatency});
    }
  }
  return all;
}

std::string essence_of(std::string_view name) {
  std::string text = fold_case(name);
  for (const std::string_view word :
       {"nvidia", "geforce", "tesla", "rtx", "sxm4", "sxm5", "sxm", "80gb", "hbm3", "gen", ".0"}) {
    if (const std::size_t at = text.find(word); at != std::string::npos)
      text.erase(at, word.size());
  }
  std::erase_if(text, [](char letter) { return letter == ' ' || letter == '-' || letter == '_'; });
  return text;
}

template <class All>
auto named(const All& all, std::string_view name, const std::string& what) {
  std::vector<std::string> names;
  for (const auto& each : all) {
    if (essence_of(each.name) == essence_of(name)) return each;
    names.emplace_back(each.name);
  }
  throw Error("'" + std::string(name) + "' is not " + what + "; the nearest are " +
              nearest_names(name, names));
}

void connect(Machine& machine, const Card& card, const char* pcie) {
  machine.to_gpu = link_named(pcie);
  machine.between_gpus = link_named(card.nvlink != nullptr ? card.nvlink : pcie);
  if (card.nvlink == nullptr) machine.between_gpus->latency_seconds *= 2;
}

double bits_of(DType dtype) { return static_cast<double>(8 * size_of(dtype)); }

double lossless_ratio(const Codec&, DType dtype) {
  if (dtype == DType::kBFloat16) return 1.52;
  return size_of(dtype) > 1 ? 1.18 : 1;
}
double fixed_ratio(const Codec& codec, DType dtype) { return bits_of(dtype) / (codec.bits + 0.48); }
double calibrated_ratio(const Codec& codec, DType dtype) { return bits_of(dtype) / codec.rate; }
double unknown_ratio(const Codec&, DType) { return 0; }

double by_multiprocessors(const Processor& gpu) {
  // Sixteen CPU cores code about as fast as two SMs.
  return (gpu.multiprocessors > 0 ? gpu.multiprocessors : 2) / 132.0;
}
double by_flops(const Processor& gpu) {
  return std::min(gpu.roofline.flops_per_second / 989.5e12, 1.0);
}
double unscaled(const Processor&) { return 1; }

/// A codec's figures on an H100, from docs/benchmarks.md.
struct CodecRow {
  std::string_view name;
  double (*ratio)(const Codec&, DType);
  double encode_bytes_per_second;
  double decode_bytes_per_second;
  double latency_seconds;
  /// The codec's speed on a processor, as a multiple of its speed on an H100.
  double (*speed_scale)(const Processor&);
};

constexpr auto kCodecs = std::to_array<CodecRow>({
    {"lossless", lossless_ratio, 1222e9, 1592e9, 10e-6, by_multiprocessors},
    {"fixed", fixed_ratio, 867e9, 1509e9, 12e-6, by_multiprocessors},
    {"calibrated", calibrated_ratio, 111e9, 138e9, 700e-6, by_flops},
    {"bounded", unknown_ratio, 220e9, 344e9, 200e-6, by_multiprocessors},
    {"video", unknown_ratio, 0.02e9, 4.7e9 / 7, 1e-3, unscaled},
});

/// The codec's spec up to the colon, such as "fixed".
std::string codec_name(const Codec& codec) {
  const std::string spec = codec.spec();
  return spec.substr(0, spec.find(':'));
}

const CodecRow& row_of(const Codec& codec) {
  const std::string name = codec_name(codec);
  for (const CodecRow& row : kCodecs) {
    if (row.name == name) return row;
  }
  throw Error("the planner has no figures for the codec " + name);
}

}  // namespace

Link link_named(std::string_view text) {
  const std::string folded = fold_case(text);
  if (folded.find_first_of("0123456789.-") != 0) return named(links(), text, "a known link");
  return {std::string(text), Kind::kNetwork, parse_rate(text), kNetworkLatency, kGiven};
}

Machine machine_with(std::string_view gpu) {
  // One socket with eight channels of DDR5.
  const Processor cpu{"CPU", {2e12, 200e9}, 256 * 0x1p30, 0, kAssumed};
  if (fold_case(gpu) == "cpu") return {.name = "CPU", .gpu = cpu, .cpu = cpu};
  const Card card = named(kCards, gpu, "a known GPU");
  Machine machine{.name = card.name,
                  .gpu = {card.name,
                          {card.tflops * 1e12, card.gigabytes_per_second * 1e9},
                          card.gibibytes * 0x1p30,
                          card.multiprocessors},
                  .cpu = cpu};
  connect(machine, card, card.pcie);
  return machine;
}

Machine machine_named(const std::string& name_or_path) {
  std::error_code unknown;
  if (std::filesystem::exists(name_or_path, unknown)) return read_machine(name_or_path);
  const Preset preset = named(kPresets, name_or_path, "a file, nor a preset");
  Machine machine = machine_with(preset.card);
  if (preset.pcie != nullptr) connect(machine, named(kCards, preset.card, "a card"), preset.pcie);
  machine.name = preset.name;
  machine.gpus = preset.gpus;
  machine.uplinks = preset.uplinks;
  machine.nics = preset.nics;
  machine.network = link_named(preset.network);
  machine.network->origin = kAssumed;
  return machine;
}

CodecCost cost_of(const Codec& codec, DType dtype, const Machine& machine) {
  CodecCost cost{codec.spec()};
  if (!codec.takes(dtype)) {
    throw Error(cost.spec + " does not take " + std::string(name_of(dtype)));
  }
  if (codec.is_raw()) return cost;
  const CodecRow& row = row_of(codec.is_auto() ? Codec::lossless() : codec);
  const double scale = row.speed_scale(machine.gpu);
  cost.ratio = row.ratio(codec, dtype);
  cost.encode_bytes_per_second = row.encode_bytes_per_second * scale;
  cost.decode_bytes_per_second = row.decode_bytes_per_second * scale;
  cost.latency_seconds = row.latency_seconds;
  // Speeds measured on the machine replace the table's. All widths of `fixed` run at much the same
  // speed, so another width's measurement serves if this one has none.
  for (const CodecCost& measured : machine.codecs) {
    if (codec_name(Codec::parse(measured.spec)) != codec_name(codec)) continue;
    const double ratio = cost.ratio;
    cost = measured;
    cost.spec = codec.spec();
    cost.ratio = ratio;
    if (measured.spec == cost.spec) break;
  }
  return cost;
}

}  // namespace widelane::planning
