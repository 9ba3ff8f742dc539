#include <algorithm>
#include <array>
#include <numeric>

#include "core/gpu.hpp"
#include "core/units.hpp"
#include "probe/diagnosis.hpp"
#include "widelane/plan.hpp"
#include "widelane/video.hpp"

namespace widelane {
namespace {

using namespace probing;
using planning::Link;

constexpr std::array kPeerNames{"unavailable", "corrupts", "slower", "used"};

// The time for each kind of link, which all the cards share.
constexpr double kLinkSeconds = 3;

class MachineProbe {
 public:
  Answer run(const std::filesystem::path& folder) {
    planning::Machine& machine = found_.machine;
    // The disk comes first, so that a wrong folder fails before the other measurements are made.
    if (!folder.empty()) add_disk(folder);
    const int gpus = gpu_count();
    const Device main = gpus > 0 ? Device::cuda(0) : Device::cpu();
    // A shared host's speed varies, so a core is timed at several moments of the probe.
    std::vector python{estimate_python_layer()};
    machine.cpu = processor(Device::cpu());
    python.push_back(estimate_python_layer());
    const auto python_row = std::ssize(table_);
    if (gpus == 0) machine.cards.push_back({machine.cpu});
    machine.uplinks = std::max(gpus, 1);
    for (int index = 0; index < gpus; ++index) add_gpu(Device::cuda(index));
    for (const char* spec : {"lossless", "fixed:8", "fixed:4", "bounded:0.01"}) {
      const auto& cost = machine.codecs.emplace_back(measure_codec(Codec::parse(spec), main));
      table_.push_back({spec, "encodes " + format_rate(cost.encode_bytes_per_second) +
                                  ", decodes " + format_rate(cost.decode_bytes_per_second) +
                                  " on " + name_of(main)});
      python.push_back(estimate_python_layer());
    }
    machine.python_layer_seconds =
        std::reduce(python.begin(), python.end()) / static_cast<double>(python.size());
    table_.insert(table_.begin() + python_row,
                  {"  Python", "about " + format_seconds(machine.python_layer_seconds) +
                                   " for a layer of transformers, going by a core's speed"});
    extras_.emplace_back("video_encoder", video("video encoder", video_encoder_of(main)));
    extras_.emplace_back("video_decoder", video("video decoder", video_decoder_of(main)));

    std::string text = format_table(table_) + "\n";
    std::vector<Json> sentences;
    for (const std::string& sentence : diagnose(found_)) {
      text += sentence + "\n";
      sentences.emplace_back(sentence);
    }
    Json::Members fields = describe(machine);
    fields.insert(fields.end(), extras_.begin(), extras_.end());
    fields.emplace_back("links", Json::list(links_));
    fields.emplace_back("slots", Json::list(slots_));
    fields.emplace_back("diagnosis", Json::list(sentences));
    return {text, Json::object(fields).text()};
  }

 private:
  planning::Processor processor(Device device) {
    const gpu::Scope scope(device);
    planning::Processor found{device.is_cuda() ? gpu::model_of(device) : cpu_name(),
                              measure_products(device), memory_of(device),
                              device.is_cuda() ? gpu::multiprocessors() : 0, planning::kMeasured};
    const double copying = measure_memory(device);
    const planning::Roofline& roofline = found.roofline;
    table_.push_back(
        {name_of(device),
         found.name + ", " + format_bytes(static_cast<std::size_t>(found.memory_bytes))});
    table_.push_back({"  products", format_quantity(roofline.flops_per_second, "FLOP/s") + " in " +
                                        (device.is_cuda() ? "float16" : "float32") + ", reading " +
                                        format_rate(roofline.bytes_per_second) + ", after " +
                                        format_seconds(roofline.launch_seconds)});
    table_.push_back({"  a copy", format_rate(copying) + ", read and written"});
    if (found_.machine.cards.empty()) {
      extras_.emplace_back(
          device.is_cuda() ? "gpu_copy_bytes_per_second" : "cpu_copy_bytes_per_second", copying);
    }
    std::string rates;
    for (const char* spec : {"raw", "fixed:8", "fixed:4"}) {
      found.attention[spec] = measure_attention(Codec::parse(spec), device);
      rates += (rates.empty() ? "" : ", ") + format_rate(found.attention[spec]) + " over " + spec;
    }
    table_.push_back({"  attention", rates});
    return found;
  }

  /// Reports a link, and stores it in `kept` if it is the slowest of its kind so far.
  void add_link(const Link& link, std::optional<Link>* kept, const std::string& remark = "") {
    if (kept != nullptr && (!*kept || link.bytes_per_second < (*kept)->bytes_per_second))
      *kept = link;
    table_.push_back({link.name, format_rate(link.bytes_per_second) + " after " +
                                     format_seconds(link.latency_seconds) +
                                     (remark.empty() ? "" : "; ") + remark});
    links_.push_back(Json::object({{"name", link.name},
                                   {"bytes_per_second", link.bytes_per_second},
                                   {"latency_seconds", link.latency_seconds},
                                   {"remark", remark}}));
  }

  void add_disk(const std::filesystem::path& folder) {
    const Disk disk = measure_disk(folder);
    add_link(disk.reading, &found_.machine.disk,
             "writes " + format_rate(disk.written_bytes_per_second) +
                 (disk.is_direct ? "" : "; reads may be the page cache's"));
    extras_.emplace_back("disk_written_bytes_per_second", disk.written_bytes_per_second);
  }

  void add_gpu(Device device) {
    // Cards of one model are measured once.
    std::vector<planning::Card>& cards = found_.machine.cards;
    const auto twin =
        std::ranges::find(cards, gpu::model_of(device),
                          [](const planning::Card& card) { return card.processor.name; });
    const planning::Processor own = twin == cards.end() ? processor(device) : twin->processor;
    const double seconds = kLinkSeconds / gpu_count();
    add_link(measure_link(device, Device::cpu(), seconds / 4), nullptr);
    Link link = measure_link(Device::cpu(), device, seconds);
    link.duplex_bytes_per_second = measure_duplex(device, seconds);
    add_link(link, nullptr,
             format_rate(link.duplex_bytes_per_second) + " with both directions busy");
    cards.push_back({own, link, link});
    const auto slot = found_.slots.emplace_back(slot_of(device));
    slots_.push_back(!slot ? Json()
                           : Json::object({{"generation", slot->generation},
                                           {"width", slot->width},
                                           {"best_generation", slot->best_generation},
                                           {"best_width", slot->best_width}}));
    if (slot) {
      table_.push_back({name_of(device) + " slot", "PCIe " + std::to_string(slot->generation) +
                                                       " x" + std::to_string(slot->width) + " of " +
                                                       std::to_string(slot->best_generation) +
                                                       " x" + std::to_string(slot->best_width)});
    }
    if (device.index == 0) return;
    // Measure only neighbouring GPUs. They are what a split by layers uses, and a probe of eight
    // cards then stays under a minute.
    const Device before = Device::cuda(device.index - 1);
    for (const auto& [source, target] : {std::pair(before, device), std::pair(device, before)}) {
      const LinkInfo::Peer peer = link_info(source, target).peer;
      if (found_.peer != LinkInfo::Peer::kCorrupts) found_.peer = peer;
      add_link(measure_link(source, target, seconds), &found_.machine.between_gpus,
               std::string("peer access: ") + kPeerNames.at(static_cast<std::size_t>(peer)));
    }
  }

  Json video(const char* role, const VideoBackEnd& back_end) {
    const std::string engines =
        back_end.engines > 0 ? std::to_string(back_end.engines) + " engines" : "in software";
    table_.push_back({role, back_end.name.empty() ? "none: " + back_end.obstacle
                                                  : back_end.name + ", " + engines});
    return Json::object(
        {{"name", back_end.name}, {"engines", back_end.engines}, {"obstacle", back_end.obstacle}});
  }

  Findings found_;
  Table table_;
  Json::Members extras_;
  std::vector<Json> links_;
  std::vector<Json> slots_;
};

}  // namespace

Answer probe(const std::filesystem::path& folder) { return MachineProbe().run(folder); }

}  // namespace widelane
