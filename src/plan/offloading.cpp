// plan offload: decoding with the weights on some cards, and the KV cache on others.
#include <algorithm>
#include <cmath>
#include <tuple>

#include "plan/question.hpp"
#include "plan/search.hpp"

namespace widelane::planning {
namespace {

constexpr int kMostCards = 16;
constexpr int kMostWorkers = 32;
// The reported link speed is the one that carries a step's bytes in this fraction of the step's
// computing time.
constexpr double kLinkShare = 0.2;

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

struct Deployment {
  Model model;
  double tokens;
  double latency;
  Processor card;
  Processor worker;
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

  [[nodiscard]] Design at(int cards, int workers, double batch) const {
    Design design{cards, workers, batch, 0, cards * card_price + workers * worker_price};
    const Roofline main = card.roofline.times(cards);
    if (workers == 0) {
      design.seconds = main.seconds(model.operators(batch, tokens - 1, 1));
      return design;
    }
    double round_trips = 0;
    for (const Attention& kind : model.attention) round_trips += kind.layers;
    const auto stages = [&](double rows) {
      return std::tuple(main.seconds(model.linear_operators(rows, 1)),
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
  [[nodiscard]] Design fullest(int cards, int workers) const {
    const double kv = model.kv_bytes(tokens);
    const double own = model.state_bytes + model.working_bytes(1) + (workers == 0 ? kv : 0);
    double most = (cards * card.memory_bytes - model.weight_bytes()) / own;
    if (workers > 0) most = std::min(most, workers * worker.memory_bytes * kv_ratio / kv);
    const double batch = largest_that(std::clamp(most, 0.0, kMostBatch), [&](double rows) {
      return std::isinf(latency) || at(cards, workers, rows).seconds <= latency;
    });
    return batch > 0 ? at(cards, workers, batch) : Design{};
  }

  [[nodiscard]] Design best(std::pair<int, int> cards, std::pair<int, int> workers) const {
    Design found;
    for (int a = cards.first; a <= cards.second; ++a) {
      for (int b = workers.first; b <= workers.second; ++b) {
        // More cards must gain 2%, because the cost of sharing an operator is not modelled.
        if (const Design design = fullest(a, b); design.worth() > 1.02 * found.worth())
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

std::string call_of(const Design& design, const Model& model, bool on_cpu,
                    const std::string& codec) {
  const auto is_latent = [](const Attention& kind) {
    return kind.head_values != kind.decoding_head_values;
  };
  if (design.cards > 1 || model.state_bytes > 0 ||
      std::ranges::any_of(model.attention, is_latent)) {
    return "modelled only";
  }
  const std::string workers = design.workers == 1 ? (on_cpu ? R"(["cpu"])" : R"(["cuda:1"])")
                                                  : R"([f"rank:{r}" for r in range(1, )" +
                                                        std::to_string(design.workers + 1) + ")]";
  return "wt.offload_attention(model, " + workers + ", \"" + codec +
         (design.overlaps ? "\", overlap=True)" : "\")");
}

}  // namespace

Answer answer_offload(Question& question) {
  const Model model = question.model();
  const double tokens = question.count("tokens", 2048, kMostTokens);
  const Machine machine = question.machine();
  const bool on_cpu = !question.has("worker") || fold_case(question.text("worker")) == "cpu";
  const Machine far = on_cpu ? machine : question.parsed("worker", machine_with);
  const Processor& worker = on_cpu ? far.cpu : far.gpu;
  question.note("worker", worker.name,
                worker.name + ": " + format_rate(worker.roofline.bytes_per_second) + ", " +
                    format_size(worker.memory_bytes),
                worker.origin);
  const Link link = question.link(machine, far.to_gpu);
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
                              machine.gpu,
                              attending(question, worker, codec),
                              link,
                              codec.ratio,
                              price_of(question, "price"),
                              price_of(question, "worker-price")};

  std::pair cards{1, question.has("machine") ? machine.gpus : kMostCards};
  if (question.has("gpus")) cards = {machine.gpus, machine.gpus};
  std::pair workers{1, kMostWorkers};
  if (question.has("workers"))
    workers.first = workers.second = static_cast<int>(question.count("workers", {}, 4096));
  if (const auto lack = shortfall(model.weight_bytes(), machine.gpu, cards.second); !lack.empty())
    throw Error(lack);
  const Design plain = deployment.best(cards, {0, 0});
  const Design offloaded = deployment.best(cards, workers);
  if (plain.batch == 0 && offloaded.batch == 0) {
    const auto lack =
        shortfall(model.kv_bytes(tokens) / deployment.kv_ratio, worker, workers.second);
    throw Error(lack.empty() ? "not even one sequence is served within --latency"
                             : "on the workers, " + lack);
  }

  Table table{{"Option", machine.gpu.name, "Workers", "Batch", "Step", "Tokens/s",
               priced ? "A million tokens" : "Tokens/s a device", "Call"}};
  const auto describe = [&](const char* name, const Design& design,
                            const std::string& call) -> Json {
    if (design.batch == 0) {
      table.push_back({name, "does not fit, or is too slow"});
      return {};
    }
    const double cost = 1e6 / 3600 / design.worth();
    table.push_back({name, std::to_string(design.cards), std::to_string(design.workers),
                     format_number(design.batch), format_seconds(design.seconds),
                     format_number(design.throughput()),
                     format_number(priced ? cost : design.worth()), call});
    return Json::object(
        {{"gpus", design.cards},
         {"workers", design.workers},
         {"batch", design.batch},
         {"step_seconds", design.seconds},
         {"tokens_per_second", design.throughput()},
         {"cost_per_million_tokens", priced ? Json(cost) : Json()},
         {"link_bytes_per_step", design.workers > 0 ? design.batch * deployment.link_bytes() : 0},
         {"link_needed_bytes_per_second", design.link_needed},
         {"call", call}});
  };
  const char* decision = offloaded.worth() > plain.worth() ? "offload" : "no offload";
  const Json::Members fields{
      {"decision", decision},
      {"no_offload", describe("no offload", plain, "model.generate(...)")},
      {"offload", describe("offload", offloaded, call_of(offloaded, model, on_cpu, codec.spec))}};
  std::string text = format_table(table) + "\n";
  if (offloaded.batch > 0) {
    text += "Offloading needs " + format_rate(offloaded.link_needed) +
            ", for the link to take a fifth of the time that is computed.\n";
  }
  if (!priced) text += "Without --price and --worker-price, every device counts alike.\n";
  return question.answer(fields, text + "Decision: " + decision + ".\n");
}

}  // namespace widelane::planning
