// plan offload: decoding with the weights on some cards, and the KV cache on others.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "plan/calls.hpp"
#include "plan/question.hpp"
#include "plan/search.hpp"
#include "plan/split.hpp"

namespace widelane::planning {
namespace {

constexpr int kMostCards = 16;
constexpr int kMostWorkers = 32;
// The reported link speed is the one that carries a step's bytes in this fraction of the step's
// computing time.
constexpr double kLinkShare = 0.2;

// By default a worker's cache takes this share of the host's memory.
constexpr double kHostShare = 0.5;
// On a card it takes this share of what is free.
constexpr double kCardShare = 0.9 * kUsableShare;

struct Design {
  int cards = 0;
  int workers = 0;
  double batch = 0;
  double seconds = 0;
  double hourly = 0;
  double link_needed = 0;
  bool overlaps = false;

  [[nodiscard]] double throughput() const { return batch > 0 ? batch / seconds : 0; }
  [[nodiscard]] double worth() const { return batch > 0 ? throughput() / hourly : 0; }
};

/// The cards that hold the weights, and what each of them has of the model.
struct MainCards {
  Machine machine;
  Model shard;
};

/// The numbers of cards and of workers to try.
struct Range {
  int least;
  int most;
};

struct Deployment {
  Model model;
  double tokens;
  double latency;
  Machine machine;
  Processor worker;
  double worker_bytes;
  Link link;
  double kv_ratio;
  double card_price;
  double worker_price;

  /// The bytes of queries, keys, values and outputs that cross the link for one sequence and step.
  [[nodiscard]] double link_bytes() const {
    double values = 0;
    for (const Attention& kind : model.attention) {
      values += kind.layers * (kind.heads * kind.decoding_head_values + kind.cached_values);
    }
    return values * model.value_bytes();
  }

  [[nodiscard]] Design at(const MainCards& main, int workers, double batch) const {
    const int cards = main.machine.gpus();
    Design design{cards, workers, batch, 0, cards * card_price + workers * worker_price};
    const Roofline card = main.machine.weakest().roofline;
    const auto sums = [&](double rows) {
      return sum_seconds(main.shard, main.machine, {"raw"}, rows);
    };
    if (workers == 0) {
      design.seconds = card.seconds(main.shard.operators(batch, tokens - 1, 1)) + sums(batch);
      return design;
    }
    double round_trips = 0;
    for (const Attention& kind : model.attention) round_trips += kind.layers;
    const auto stages = [&](double rows) {
      return std::tuple(card.seconds(main.shard.linear_operators(rows, 1)) + sums(rows),
                        worker.roofline.times(workers).seconds(
                            model.attention_operators(rows, tokens - 1, 1, kv_ratio)),
                        rows * link_bytes() / link.bytes_per_second);
    };
    const double waiting = 2 * round_trips * link.latency_seconds;
    const auto [linear, attention, sending] = stages(batch);
    design.seconds = linear + attention + sending + waiting;
    design.link_needed = batch * link_bytes() / (kLinkShare * (linear + attention));
    if (batch >= 2) {
      // With overlap, the batch's two halves alternate, but each of them reads all the weights.
      const auto [a, b, c] = stages(batch / 2);
      const double alternating = std::max(2 * std::max({a, b, c}), a + b + c + waiting);
      design.overlaps = alternating < design.seconds;
      design.seconds = std::min(design.seconds, alternating);
    }
    return design;
  }

  /// The largest batch that fits and is quick enough, which also gives the most tokens a second.
  [[nodiscard]] Design fullest(const MainCards& main, int workers) const {
    const Model& shard = main.shard;
    const double own =
        shard.state_bytes + shard.working_bytes(1) + (workers == 0 ? shard.kv_bytes(tokens) : 0);
    double most = (kUsableShare * main.machine.weakest().memory_bytes - shard.weight_bytes()) / own;
    if (workers > 0)
      most = std::min(most, workers * worker_bytes * kv_ratio / model.kv_bytes(tokens));
    const double batch = largest_that(std::clamp(most, 0.0, kMostBatch), [&](double rows) {
      return std::isinf(latency) || at(main, workers, rows).seconds <= latency;
    });
    return batch > 0 ? at(main, workers, batch) : Design{};
  }

  /// The cheapest design with at most `devices` cards and workers together.
  [[nodiscard]] Design best(Range cards, Range workers, int devices) const {
    Design found;
    for (int count = cards.least; count <= cards.most; ++count) {
      const std::optional<Model> shard = shard_of(model, count);
      if (!shard) continue;
      MainCards main{machine, *shard};
      // A machine that was named keeps its slots, whether or not all its cards are used.
      main.machine.is_desktop &= machine.gpus() == 1;
      main.machine.resize(count);
      for (int helpers = workers.least; helpers <= std::min(workers.most, devices - count);
           ++helpers) {
        if (const Design design = fullest(main, helpers); design.worth() > found.worth())
          found = design;
      }
    }
    return found;
  }
};

double price_of(Question& question, const char* name) {
  if (!question.has(name)) return 1;
  const double price = question.parsed(name, parse_number);
  question.note(name, price, format_number(price) + " an hour", kGiven);
  return price;
}

/// Returns `worker` with the speed of Widelane's attention kernel, if a probe has measured it.
Processor attending(Question& question, Processor worker, const CodecCost& codec) {
  auto known = worker.attention.find(codec.spec);
  // All widths of `fixed` other than 4 share one kernel, so fixed:8's speed stands for them.
  if (known == worker.attention.end() && codec.spec != "raw")
    known = worker.attention.find("fixed:8");
  if (known == worker.attention.end()) {
    const double rate = worker.roofline.bytes_per_second * codec.ratio;
    question.note("attention", rate, format_rate(rate) + " of KV, as fast as its memory",
                  kModelled);
    return worker;
  }
  const auto& [spec, rate] = *known;
  question.note("attention", rate, format_rate(rate) + " of KV, over " + spec, kMeasured);
  // In the measurement, each two-byte value met four queries at two FLOPs each: 4 FLOPs per byte.
  worker.roofline = {4 * rate, rate / codec.ratio, worker.roofline.launch_seconds};
  return worker;
}

/// Why offload_attention would refuse the model with this codec, or nothing.
std::string obstacle_to_workers(const Model& model, const CodecCost& codec) {
  if (model.state_bytes > 0) return "workers do not take recurrent layers";
  for (const Attention& kind : model.attention) {
    if (kind.head_values != kind.decoding_head_values)
      return "workers do not take latent attention";
    if (kind.borrowed_values > 0) return "workers do not take layers that share their keys";
    if (kind.stride > 1 || kind.selected != kUnlimited)
      return "workers do not take sparse attention";
    if (codec.spec != "raw" && std::fmod(kind.head_values / 2, 64) != 0)
      return codec.spec + " needs heads of a multiple of 64 channels";
  }
  // Soft caps, sinks and chunks change no size, so the model's description lacks them.
  for (const char* family : {"gemma2", "gemma3n", "gemma4", "gpt_oss", "llama4"}) {
    if (model.type.starts_with(family))
      return "workers do not compute the attention of " + model.type;
  }
  return obstacle_to_transformers(model);
}

/// Where the workers are.
struct Workers {
  /// A machine that has one.
  Machine machine;
  bool are_cpus;
  /// How many cards of the workers' kind the named machine ends with, and how many it has in all.
  int own_cards = 0;
  int all_cards = 0;
};

Workers workers_of(const Question& question, const Machine& machine) {
  if (!question.has("worker") || fold_case(question.text("worker")) == "cpu")
    return {machine, true};
  Workers workers{question.parsed("worker", machine_with), false};
  if (workers.machine.gpus() > 1) Question::refuse("worker", "name one card, and give --workers");
  if (!question.names_all_cards()) return workers;
  // --gpus counts only the main cards, so the workers are sought in the machine as it was named.
  const Machine whole = question.has("machine") ? question.parsed("machine", machine_named)
                                                : question.parsed("gpu", machine_with);
  // A probe's name for a card is the driver's, such as "NVIDIA H100 80GB HBM3".
  const std::string kind = workers.machine.cards.front().processor.name;
  const auto other =
      std::ranges::find_if(whole.cards.rbegin(), whole.cards.rend(),
                           [&](const Card& card) { return !is_card(card.processor.name, kind); });
  workers.own_cards = static_cast<int>(other - whole.cards.rbegin());
  workers.all_cards = whole.gpus();
  if (workers.own_cards > 0) workers.machine.cards = {whole.cards.back()};
  return workers;
}

/// Python that offloads the attention. It is empty if Widelane cannot run the design.
std::string call_of(const Design& design, const Model& model, const Workers& workers,
                    int first_card, bool are_ranks, const std::string& codec) {
  if (design.cards > 1 || !has_calls(model)) return {};
  std::string names;
  for (int index = 0; index < design.workers; ++index) {
    const std::string name = are_ranks          ? "rank:" + std::to_string(index + 1)
                             : workers.are_cpus ? "cpu"
                                                : "cuda:" + std::to_string(first_card + index);
    names += (index == 0 ? "\"" : ", \"") + name + "\"";
  }
  const std::string attach = "wt.offload_attention(model.to(\"cuda:0\"), [" + names + "], \"" +
                             codec + (design.overlaps ? "\", overlap=True)" : "\")");
  if (!are_ranks) return "import widelane.transformers as wt; " + attach;
  return "import torch.distributed as dist, widelane.attention, widelane.transformers as wt\n"
         "dist.init_process_group(\"gloo\")  # under torchrun, with " +
         std::to_string(design.workers + 1) +
         " ranks\n"
         "if dist.get_rank() > 0:\n"
         "    widelane.attention.serve(device=\"" +
         (workers.are_cpus ? "cpu" : "cuda:0") +
         "\")  # a machine or a visible card for each\n"
         "else:\n"
         "    with " +
         attach +
         ":\n"
         "        model.generate(ids.to(model.device))";
}

}  // namespace

Answer answer_offload(Question& question) {
  const Model model = question.model();
  const double tokens = question.count("tokens", 2048, kMostTokens);
  const Machine machine = question.machine();
  const Workers far = workers_of(question, machine);
  const Processor& worker = far.are_cpus ? far.machine.cpu : far.machine.cards.front().processor;
  question.note("worker", worker.name,
                worker.name + ": " + format_rate(worker.roofline.bytes_per_second) + ", " +
                    format_size(worker.memory_bytes),
                worker.origin);
  const Link link = question.link(machine, far.machine.slowest_slot());
  if (question.has("codec")) {
    const Codec asked =
        question.parsed("codec", [](const std::string& spec) { return Codec::parse(spec); });
    if (!asked.knows_size()) Question::refuse("codec", "workers attend over raw or fixed:BITS");
  }
  const bool priced = question.has("price");
  if (priced != question.has("worker-price"))
    Question::refuse("price", "give it and --worker-price together");
  const CodecCost codec = question.codec(model.kv_dtype, machine);
  const Deployment deployment{model,
                              tokens,
                              question.seconds("latency"),
                              machine,
                              attending(question, worker, codec),
                              worker.memory_bytes * (far.are_cpus ? kHostShare : kCardShare),
                              link,
                              codec.ratio,
                              price_of(question, "price"),
                              price_of(question, "worker-price")};

  const bool is_named = question.names_all_cards();
  Range cards{1, is_named ? machine.gpus() : kMostCards};
  if (question.has("gpus")) cards = {machine.gpus(), machine.gpus()};
  // A machine has one CPU, and prices say that more could be bought.
  const bool can_add_workers = far.own_cards > 0 || (!is_named && (priced || !far.are_cpus));
  Range workers{1, can_add_workers ? kMostWorkers : 1};
  if (question.has("workers"))
    workers.least = workers.most = static_cast<int>(question.count("workers", {}, kMostDevices));
  int devices = 2 * kMostDevices;
  if (far.own_cards > 0) {
    devices = far.all_cards;
    workers.most = std::min(workers.most, far.own_cards);
  }
  if (const auto lack =
          shortfall(model.weight_bytes(), machine.cards.front().processor, cards.most);
      !lack.empty())
    throw Error(lack);
  if (cards.least > 1 && !shard_of(model, cards.least))
    Question::refuse(
        "gpus", "the model's heads do not divide among " + std::to_string(cards.least) + " cards");

  const Design plain = deployment.best(cards, {0, 0}, 2 * kMostDevices);
  std::string obstacle = obstacle_to_workers(model, codec);
  if (obstacle.empty() && (workers.least > workers.most || cards.least + workers.least > devices))
    obstacle = machine.name + " has too few cards for the model and its workers";
  Design offloaded;
  if (obstacle.empty()) {
    // Widelane offloads from one card, so that comes first.
    if (cards.least == 1) offloaded = deployment.best({1, 1}, workers, devices);
    if (offloaded.batch == 0) offloaded = deployment.best(cards, workers, devices);
  }
  const std::string too_little = std::isinf(deployment.latency)
                                     ? "not even one sequence fits"
                                     : "not even one sequence fits, and is served within --latency";
  if (obstacle.empty() && offloaded.batch == 0) obstacle = too_little;
  if (plain.batch == 0 && offloaded.batch == 0)
    throw Error(too_little + (obstacle == too_little ? ", with workers or without"
                                                     : " without workers, and " + obstacle));

  Table table{{"Option", machine.cards.front().processor.name, "Workers", "Batch", "Step",
               "Tokens/s", priced ? "A million tokens" : "Tokens/s a device"}};
  std::vector<std::pair<std::string, std::string>> calls;
  const auto describe = [&](const char* name, const Design& design,
                            const std::string& call) -> Json {
    if (design.batch == 0) return {};
    calls.emplace_back(name, call);
    const double cost = 1e6 / 3600 / design.worth();
    table.push_back({name, std::to_string(design.cards), std::to_string(design.workers),
                     format_number(design.batch), format_seconds(design.seconds),
                     format_number(design.throughput()),
                     format_number(priced ? cost : design.worth())});
    return Json::object(
        {{"gpus", design.cards},
         {"workers", design.workers},
         {"batch", design.batch},
         {"step_seconds", design.seconds},
         {"tokens_per_second", design.throughput()},
         {"cost_per_million_tokens", priced ? Json(cost) : Json()},
         {"link_bytes_per_step", design.workers > 0 ? design.batch * deployment.link_bytes() : 0},
         {"link_needed_bytes_per_second", design.link_needed},
         {"call", call_field(call)}});
  };
  const char* decision = offloaded.worth() > plain.worth() ? "offload" : "no offload";
  std::vector<int> main_cards(std::max(plain.cards, 1));
  std::iota(main_cards.begin(), main_cards.end(), 0);
  const bool are_ranks =
      link.kind == Link::Kind::kNetwork || (far.are_cpus && offloaded.workers > 1);
  const int first_card = far.own_cards > 0 ? far.all_cards - offloaded.workers : 1;
  const Json::Members fields{
      {"decision", decision},
      {"no_offload", describe("no offload", plain, serving_call(model, main_cards, "raw"))},
      {"offload", describe("offload", offloaded,
                           call_of(offloaded, model, far, first_card, are_ranks, codec.spec))},
      {"cannot_offload", obstacle.empty() ? Json() : Json(obstacle)},
      {"setup", setup_field(model)}};
  std::string text = format_table(table) + "\n";
  if (plain.batch == 0) text += "Without workers, " + too_little + ".\n";
  if (!obstacle.empty()) text += "Offloading cannot run: " + obstacle + ".\n";
  if (offloaded.cards > 1)
    text += "Widelane offloads attention from one card only, so it cannot run this design.\n";
  if (offloaded.batch > 0) {
    text += "Offloading needs " + format_rate(offloaded.link_needed) +
            ", for the link to take a fifth of the time that is computed.\n";
  }
  if (!priced) text += "Without --price and --worker-price, every device counts alike.\n";
  return question.answer(fields,
                         text + "Decision: " + decision + ".\n" + format_calls(model, calls));
}

}  // namespace widelane::planning
