// `plan split`: a model on one card, streamed to one, split by layers, or tensor-parallel.
#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "plan/calls.hpp"
#include "plan/question.hpp"
#include "plan/split.hpp"

namespace widelane::planning {
namespace {

// vLLM computes a long prompt in parts of at most so many tokens.
constexpr double kEngineTokens = 8192;

/// vLLM on these cards: tensor parallelism, if there are several.
Split served_split(const Job& job, const Model& shard, const Machine& whole,
                   const std::vector<int>& cards, const CodecCost& codec) {
  Machine machine = whole;
  machine.cards.clear();
  for (const int card : cards) machine.cards.push_back(whole.cards[card]);
  // Neighbours share an uplink whether or not the other cards take part.
  machine.uplinks = std::max(1, whole.uplinks * machine.gpus() / whole.gpus());
  const Processor gpu = machine.weakest();
  const double needed = shard.weight_bytes() + job.cache_bytes(shard) +
                        shard.working_bytes(std::min(job.batch * job.tokens, kEngineTokens));
  if (std::string lack = lack_of_room(needed, gpu); !lack.empty()) return {.obstacle = lack};

  Split split{.cards = cards, .memory_bytes = std::vector(cards.size(), needed)};
  const CodecCost own = cost_on(gpu, codec, shard, whole);
  split.time(job, [&](double past, double tokens) {
    const double sums = sum_seconds(shard, machine, own, job.batch * tokens);
    return StepTime{gpu.roofline.seconds(shard.operators(job.batch, past, tokens)) + sums, sums};
  });
  split.call = serving_call(job.model, cards, codec.spec);
  return split;
}

/// Tensor parallelism over as many of the cards as can share the model, the largest first.
Split tensor_split(const Job& job, const Machine& machine, const CodecCost& codec) {
  if (codec.spec.starts_with("video")) return {.obstacle = "sums do not take " + codec.spec};
  std::vector<int> order(machine.cards.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{},
                           [&](int card) { return machine.cards[card].processor.memory_bytes; });
  std::string obstacle;
  for (int count = machine.gpus(); count >= 2; --count) {
    const std::optional<Model> shard = shard_of(job.model, count);
    if (!shard) continue;
    std::vector cards(order.begin(), order.begin() + count);
    std::ranges::sort(cards);
    Split split = served_split(job, *shard, machine, cards, codec);
    if (split.obstacle.empty()) return split;
    if (obstacle.empty()) obstacle = "on " + std::to_string(count) + " cards, " + split.obstacle;
  }
  if (obstacle.empty())
    obstacle = "the model's heads and matrices do not divide among " +
               std::to_string(machine.gpus()) + " cards or fewer";
  return {.obstacle = obstacle};
}

/// The quickest of `on_card(index)` for the machine's cards. If none can run, the largest card's.
Split on_best_card(const Job& job, const Machine& machine,
                   const std::function<Split(int)>& on_card) {
  std::vector<Split> splits;
  splits.reserve(machine.cards.size());
  for (int card = 0; card < machine.gpus(); ++card) splits.push_back(on_card(card));
  return *std::ranges::min_element(splits, {}, [&](const Split& split) {
    if (split.obstacle.empty()) return std::pair(false, split.request_seconds(job));
    return std::pair(true, -machine.cards[&split - splits.data()].processor.memory_bytes);
  });
}

/// Applies --link to the machine. It replaces the cards' slots, and any path between them.
void connect(Question& question, Machine& machine) {
  if (question.has("link")) {
    Link given = question.given_link(machine);
    if (given.origin != kMeasured) given.latency_seconds = kLocalLatency;
    machine.use_slots(given);
    machine.between_gpus = given;
    if (given.lanes > 0 && machine.slowest_slot()) machine.between_gpus.reset();
  }
  const std::optional<Link> slot = machine.slowest_slot();
  if (!machine.between_gpus && !slot) {
    if (machine.gpus() > 1) Question::refuse("link", "it is required between CPUs");
    return;
  }
  Link link = machine.between_gpus ? *machine.between_gpus : *slot;
  question.settle(link);
  if (machine.between_gpus) machine.between_gpus = link;
  for (Card& card : machine.cards) {
    if (card.slot && question.has("link-latency"))
      card.slot->latency_seconds = link.latency_seconds;
  }
}

std::vector<CodecCost> codecs_of(Question& question, const Model& model, const Machine& machine) {
  std::vector<CodecCost> codecs{{"raw"}};
  if (question.has("codec")) {
    CodecCost asked = question.codec(model.dtype, machine);
    if (Codec::parse(asked.spec).needs_context())
      Question::refuse("codec", "calibrated codes KV, not activations");
    if (asked.spec == "auto") asked.spec = "lossless";
    if (asked.spec != "raw") codecs.push_back(asked);
  } else {
    if (question.has("ratio")) Question::refuse("ratio", "it needs --codec");
    for (const char* spec : {"lossless", "fixed:8", "fixed:6", "fixed:4"})
      codecs.push_back(question.codec(Codec::parse(spec), model.dtype, machine));
  }
  if (!has_calls(model)) codecs.resize(1);
  return codecs;
}

/// The row that is recommended for one way to run the model.
struct Choice {
  std::string name;
  /// Whether it is lossy, although no lossy codec was named.
  bool is_ruled_out;
  double seconds;
  std::string call;
  Json row;

  [[nodiscard]] std::pair<bool, double> rank() const { return {is_ruled_out, seconds}; }
};

/// Collects the splits, and writes the answer.
class Comparison {
 public:
  Comparison(const Job& job, bool allows_loss) : job_(job), allows_loss_(allows_loss) {}

  /// Adds a row for each codec with which this way can run, or else the reason that none can.
  void add(const std::string& way, const std::vector<CodecCost>& codecs,
           const std::function<Split(const CodecCost&)>& split_with) {
    std::vector<std::string> refused;
    std::string first_obstacle;
    std::optional<Choice> quickest;
    for (const CodecCost& codec : codecs) {
      const Split split = split_with(codec);
      if (split.obstacle.empty()) {
        add_row(way, codec.spec, split);
        const Choice choice{way + ", " + codec.spec,
                            !allows_loss_ && Codec::parse(codec.spec).is_lossy(),
                            split.request_seconds(job_), split.call, rows_.back()};
        if (!quickest || choice.rank() < quickest->rank()) quickest = choice;
        continue;
      }
      refused_.push_back(
          Json::object({{"split", way}, {"codec", codec.spec}, {"reason", split.obstacle}}));
      refused.push_back(way + ", " + codec.spec + ": " + split.obstacle);
      if (first_obstacle.empty()) first_obstacle = split.obstacle;
    }
    if (quickest) choices_.push_back(*quickest);
    if (!quickest) refused = {way + ": " + first_obstacle};
    reasons_.insert(reasons_.end(), refused.begin(), refused.end());
  }

  [[nodiscard]] Answer answer(const Question& question) const {
    if (rows_.empty()) throw Error("the model cannot run in any way." + reasons_joined_by(" "));
    std::string text = format_table(table_);
    if (!reasons_.empty()) text += "\nWhat cannot run:" + reasons_joined_by("\n  ") + "\n";
    const Choice& best = *std::ranges::min_element(choices_, {}, &Choice::rank);
    text += best.is_ruled_out
                ? "\nOnly a lossy codec makes the model fit.\n"
                : "\nThe quickest request" + std::string(allows_loss_ ? "" : " without loss") +
                      ": " + best.name + ".\n";
    std::vector<std::pair<std::string, std::string>> calls;
    calls.reserve(choices_.size());
    for (const Choice& choice : choices_) calls.emplace_back(choice.name, choice.call);
    return question.answer({{"best", best.is_ruled_out ? Json() : best.row},
                            {"options", Json::list(rows_)},
                            {"cannot_run", Json::list(refused_)},
                            {"setup", setup_field(job_.model)}},
                           text + format_calls(job_.model, calls));
  }

 private:
  [[nodiscard]] std::string reasons_joined_by(const std::string& separator) const {
    std::string text;
    for (const std::string& reason : reasons_) text += separator + reason + ".";
    return text;
  }

  void add_row(const std::string& way, const std::string& codec, const Split& split) {
    const double request = split.request_seconds(job_);
    const double memory = std::ranges::max(split.memory_bytes);
    table_.push_back(
        {way, codec, format_seconds(split.prefill.seconds),
         split.prefill.link_seconds > 0 ? format_seconds(split.prefill.link_seconds) : "-",
         format_seconds(split.decode.seconds), format_seconds(request),
         std::to_string(split.cards.size()), format_size(memory),
         split.host_bytes > 0 ? format_size(split.host_bytes) : "-"});
    const auto list = [](const auto& values) { return Json::list({values.begin(), values.end()}); };
    rows_.push_back(Json::object({{"split", way},
                                  {"codec", codec},
                                  {"prefill_seconds", split.prefill.seconds},
                                  {"prefill_link_seconds", split.prefill.link_seconds},
                                  {"decode_seconds", split.decode.seconds},
                                  {"request_seconds", request},
                                  {"gpus", split.cards.size()},
                                  {"cards", list(split.cards)},
                                  {"memory_bytes", std::ceil(memory)},
                                  {"card_memory_bytes", list(split.memory_bytes)},
                                  {"host_bytes", std::ceil(split.host_bytes)},
                                  {"call", call_field(split.call)}}));
  }

  const Job& job_;
  bool allows_loss_;
  Table table_{{"Split", "Codec", "Prefill", "On the link", "A token", "Request", "Cards",
                "Fullest card", "Host"}};
  std::vector<Json> rows_;
  std::vector<Json> refused_;
  std::vector<std::string> reasons_;
  std::vector<Choice> choices_;
};

}  // namespace

Answer answer_split(Question& question) {
  const Job job{.model = question.model(),
                .batch = question.count("batch", 1, kMostBatch),
                .tokens = question.count("tokens", 2048, kMostTokens),
                .output = question.count("output-tokens", 256, kMostTokens)};
  Machine machine = question.machine(2);
  connect(question, machine);
  // Where a second card is only assumed, the rows for one card are for a machine without it.
  Machine alone = machine;
  if (!question.names_all_cards() && !question.has("gpus") && !question.has("lanes"))
    alone.resize(1);
  if (const std::optional<Link>& slot = alone.cards.front().slot) question.note("host link", *slot);
  const bool knows_host = question.has("host-memory") || machine.cpu.origin == kMeasured;
  question.note("host memory", machine.cpu.memory_bytes, format_size(machine.cpu.memory_bytes),
                question.has("host-memory") ? kGiven : machine.cpu.origin);
  const double python = machine.python_layer_seconds;
  question.note(
      "python layer", python, format_seconds(python),
      python == kAssumedPythonLayerSeconds ? kAssumed : "scaled from a core's measured speed");
  const std::vector<CodecCost> codecs = codecs_of(question, job.model, machine);

  // A lossy codec is chosen only if it was named.
  Comparison comparison(job, question.has("codec"));
  comparison.add("one card", {codecs.front()}, [&](const CodecCost& raw) {
    return on_best_card(
        job, machine, [&](int card) { return served_split(job, job.model, machine, {card}, raw); });
  });
  comparison.add("streamed weights", codecs, [&](const CodecCost& codec) {
    return on_best_card(
        job, alone, [&](int card) { return streamed_split(job, alone, card, codec, knows_host); });
  });
  if (machine.gpus() > 1) {
    comparison.add("layers", codecs,
                   [&](const CodecCost& codec) { return layer_split(job, machine, codec); });
    comparison.add("tensor parallel", codecs,
                   [&](const CodecCost& codec) { return tensor_split(job, machine, codec); });
  }
  return comparison.answer(question);
}

}  // namespace widelane::planning
