// The file that `probe` writes. docs/hardware.md lists its fields.
#include "plan/machine.hpp"

namespace widelane::planning {
namespace {

constexpr int kVersion = 1;
// Slots whose measured speeds are within this factor of each other count as alike.
constexpr double kAlikeSlots = 1.25;

Json describe(const Processor& processor) {
  const Roofline& roofline = processor.roofline;
  std::vector<Json> attention;
  attention.reserve(processor.attention.size());
  for (const auto& [codec, rate] : processor.attention) {
    attention.push_back(Json::object({{"codec", codec}, {"bytes_per_second", rate}}));
  }
  return Json::object({{"name", processor.name},
                       {"flops_per_second", roofline.flops_per_second},
                       {"bytes_per_second", roofline.bytes_per_second},
                       {"launch_seconds", roofline.launch_seconds},
                       {"sharpness", roofline.sharpness},
                       {"memory_bytes", processor.memory_bytes},
                       {"multiprocessors", processor.multiprocessors},
                       {"attention", Json::list(attention)}});
}

Json describe(const std::optional<Link>& link) {
  if (!link) return {};
  Json::Members fields{{"name", link->name},
                       {"bytes_per_second", link->bytes_per_second},
                       {"latency_seconds", link->latency_seconds}};
  if (link->duplex_bytes_per_second > 0)
    fields.emplace_back("duplex_bytes_per_second", link->duplex_bytes_per_second);
  return Json::object(fields);
}

/// Each card with its link, or null if `gpu` and `to_gpu` describe them all.
Json describe_unlike_cards(const Machine& machine) {
  const std::optional<Link> slowest = machine.slowest_slot();
  bool are_alike = true;
  std::vector<Json> cards;
  for (const Card& card : machine.cards) {
    are_alike &= card.processor.name == machine.cards.front().processor.name;
    if (card.slot && slowest)
      are_alike &= card.slot->bytes_per_second < kAlikeSlots * slowest->bytes_per_second;
    cards.push_back(
        Json::object({{"gpu", describe(card.processor)}, {"to_gpu", describe(card.slot)}}));
  }
  return are_alike ? Json() : Json::list(cards);
}

int devices_in(const Fields& fields, std::string_view key, int absent) {
  const std::int64_t count = fields.count(key, absent);
  if (count > kMostDevices) fields.refuse(key, "is above " + std::to_string(kMostDevices));
  return static_cast<int>(count);
}

Processor processor_in(const Fields& fields) {
  const double sharpness = fields.number("sharpness", Roofline{}.sharpness);
  if (sharpness < 1) fields.refuse("sharpness", "must be 1 or more");
  std::map<std::string, double> attention;
  for (const Fields& each : fields.objects("attention")) {
    attention[Codec::parse(each.text("codec")).spec()] = each.positive("bytes_per_second");
  }
  return {fields.text("name"),
          {fields.positive("flops_per_second"), fields.positive("bytes_per_second"),
           fields.number("launch_seconds", 0), sharpness},
          fields.positive("memory_bytes"),
          devices_in(fields, "multiprocessors", 0),
          kMeasured,
          attention};
}

std::optional<Link> link_in(const Fields& file, const char* key, Link::Kind kind) {
  if (!file.has(key)) return {};
  const Fields link = file.object(key);
  return Link{.name = link.text("name", key),
              .kind = kind,
              .bytes_per_second = link.positive("bytes_per_second"),
              .latency_seconds = link.number("latency_seconds", 0),
              .origin = kMeasured,
              .duplex_bytes_per_second = link.number("duplex_bytes_per_second", 0)};
}

Card card_in(const Fields& fields, const char* processor) {
  const std::optional<Link> link = link_in(fields, "to_gpu", Link::Kind::kPcie);
  return {processor_in(fields.object(processor)), link, link};
}

std::vector<Card> cards_in(const Fields& file) {
  std::vector<Card> cards;
  for (const Fields& each : file.objects("cards")) cards.push_back(card_in(each, "gpu"));
  if (std::ssize(cards) > kMostDevices)
    file.refuse("cards", "has more than " + std::to_string(kMostDevices));
  if (!cards.empty()) return cards;
  if (!file.has("gpu")) return {card_in(file, "cpu")};
  cards.assign(devices_in(file, "gpus", 1), card_in(file, "gpu"));
  return cards;
}

}  // namespace

Json::Members describe(const Machine& machine) {
  std::vector<Json> codecs;
  codecs.reserve(machine.codecs.size());
  for (const CodecCost& codec : machine.codecs) {
    codecs.push_back(Json::object({{"codec", codec.spec},
                                   {"encode_bytes_per_second", codec.encode_bytes_per_second},
                                   {"decode_bytes_per_second", codec.decode_bytes_per_second},
                                   {"latency_seconds", codec.latency_seconds}}));
  }
  const Processor& first = machine.cards.front().processor;
  const bool has_gpu = first.multiprocessors > 0;
  return {{"widelane_machine", kVersion},
          {"cpu", describe(machine.cpu)},
          {"python_layer_seconds", machine.python_layer_seconds},
          {"gpu", has_gpu ? describe(first) : Json()},
          {"gpus", has_gpu ? machine.gpus() : 0},
          {"cards", describe_unlike_cards(machine)},
          {"uplinks", machine.uplinks},
          {"to_gpu", describe(machine.slowest_slot())},
          {"between_gpus", describe(machine.between_gpus)},
          {"disk", describe(machine.disk)},
          {"codecs", Json::list(codecs)}};
}

Machine read_machine(const std::filesystem::path& path) {
  const Fields file = Fields::read(path);
  if (file.count("widelane_machine") > kVersion) {
    file.refuse("widelane_machine", "is a later version than this Widelane reads");
  }
  Machine machine{
      .name = path.filename().string(),
      .cards = cards_in(file),
      .cpu = processor_in(file.object("cpu")),
      .uplinks = devices_in(file, "uplinks", 1),
      .between_gpus = link_in(file, "between_gpus", Link::Kind::kPcie),
      .nics = devices_in(file, "nics", 1),
      .network = link_in(file, "network", Link::Kind::kNetwork),
      .disk = link_in(file, "disk", Link::Kind::kDisk),
  };
  if (file.has("python_layer_seconds"))
    machine.python_layer_seconds = file.positive("python_layer_seconds");
  for (const Fields& codec : file.objects("codecs")) {
    machine.codecs.push_back(
        {Codec::parse(codec.text("codec")).spec(), 1, codec.positive("encode_bytes_per_second"),
         codec.positive("decode_bytes_per_second"), codec.number("latency_seconds", 0), kMeasured});
  }
  return machine;
}

}  // namespace widelane::planning
