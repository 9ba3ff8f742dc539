#include "store/replay.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_map>

#include "plan/chart.hpp"
#include "plan/fetch_compute_split.hpp"
#include "plan/fetching.hpp"
#include "store/index.hpp"
#include "store/trace.hpp"

namespace widelane::storage {
namespace {

using planning::Question;

constexpr double kMostNodes = 1000;

struct ModelledTier {
  std::string name;
  u64 capacity;
  planning::Link link;

  [[nodiscard]] bool is_shared() const { return name == "pool"; }
};

struct Setting {
  planning::Model model;
  planning::Machine machine;
  planning::CodecCost codec{};
  std::int64_t block_tokens = 0;
  std::size_t nodes = 1;
  double reuse_weight = Index::kReuseWeight;
  std::vector<ModelledTier> tiers{};

  /// The coded size of a block. Every block is stored whole, even in sliding-window layers.
  [[nodiscard]] u64 block_bytes() const {
    return std::max<u64>(
        std::llround(model.kv_bytes(1) * static_cast<double>(block_tokens) / codec.ratio), 1);
  }

  [[nodiscard]] double prefill(std::int64_t first, std::int64_t last) const {
    return planning::prefill_seconds(model, machine, static_cast<double>(first),
                                     static_cast<double>(last - first));
  }

  [[nodiscard]] double total_capacity() const {
    double bytes = 0;
    for (const ModelledTier& tier : tiers)
      bytes +=
          static_cast<double>(tier.capacity) * static_cast<double>(tier.is_shared() ? 1 : nodes);
    return bytes;
  }
};

struct Totals {
  double tokens = 0;
  std::vector<double> hits;
  double prefill = 0;
  double computed = 0;
  double waiting = 0;
  std::vector<double> first_tokens{};
  std::map<std::string, int> decisions{{"fetch", 0}, {"recompute", 0}, {"both", 0}};

  [[nodiscard]] double hit_rate() const { return std::reduce(hits.begin(), hits.end()) / tokens; }
  [[nodiscard]] double mean(double sum) const {
    return sum / static_cast<double>(first_tokens.size());
  }
  [[nodiscard]] double mean_first_token() const {
    return mean(std::reduce(first_tokens.begin(), first_tokens.end()));
  }
  [[nodiscard]] double first_token_at(double share) const {
    return first_tokens[static_cast<std::size_t>(share *
                                                 static_cast<double>(first_tokens.size() - 1))];
  }
};

class Simulation {
 public:
  explicit Simulation(const Setting& setting)
      : setting_(setting),
        free_at_(setting.nodes),
        totals_{0, std::vector<double>(setting.tiers.size())} {
    for (const ModelledTier& tier : setting.tiers)
      indexes_.emplace_back(tier.is_shared() ? 1 : setting.nodes,
                            Index(tier.capacity, setting.reuse_weight));
  }

  Totals run(const std::vector<Request>& requests) {
    for (const Request& request : requests) serve(request);
    std::ranges::sort(totals_.first_tokens);
    return totals_;
  }

 private:
  struct Service {
    std::size_t node;
    /// For each block of the stored prefix, the nearest tier that holds it.
    std::vector<std::size_t> tiers{};
    std::int64_t computed_blocks = 0;
    double computing = 0;
    double seconds = 0;
  };

  Index& index_of(std::size_t tier, std::size_t node) {
    return indexes_[tier][std::min(node, indexes_[tier].size() - 1)];
  }

  [[nodiscard]] std::int64_t token_at(const Request& request, std::int64_t block) const {
    return std::min(block * setting_.block_tokens, request.tokens - 1);
  }

  Service estimate(const Request& request, std::size_t node) {
    Service service{node};
    for (const Id block : request.blocks) {
      std::size_t tier = 0;
      while (tier < indexes_.size() && index_of(tier, node).find(block) == nullptr) ++tier;
      if (tier == indexes_.size()) break;
      service.tiers.push_back(tier);
    }
    const std::int64_t blocks = std::ssize(service.tiers);
    const auto computing = [&](std::int64_t count) {
      return setting_.prefill(0, token_at(request, count));
    };
    const auto fetching = [&](std::int64_t count) {
      double longest = 0;
      for (std::size_t tier = 0; tier < indexes_.size(); ++tier) {
        const auto held = std::count(service.tiers.end() - count, service.tiers.end(), tier);
        const double bytes =
            setting_.model.kv_bytes(1) * static_cast<double>(held * setting_.block_tokens);
        longest = std::max(longest, planning::fetch_seconds(bytes, setting_.tiers[tier].link,
                                                            setting_.codec, setting_.machine));
      }
      return longest;
    };
    const planning::FetchComputeSplit meeting = planning::decide(blocks, computing, fetching);
    const double rest = setting_.prefill(token_at(request, blocks), request.tokens);
    service.computed_blocks = meeting.computed;
    service.computing = computing(meeting.computed) + rest;
    service.seconds = meeting.seconds + rest;
    // If nothing is fetched, the whole prompt is computed in one pass.
    if (meeting.computed == blocks)
      service.seconds = service.computing = setting_.prefill(0, request.tokens);
    return service;
  }

  /// Routes a request to the node that is free first, or to the node that last served the longest
  /// part of its prefix if that would finish sooner.
  Service route(const Request& request) {
    const auto end_of = [&](const Service& service) {
      return std::max(free_at_[service.node], request.seconds) + service.seconds;
    };
    Service best = estimate(request, std::ranges::min_element(free_at_) - free_at_.begin());
    if (setting_.nodes == 1) return best;
    std::size_t last_used = best.node;
    for (const Id block : request.blocks) {
      if (const auto seen = last_node_.find(block.low); seen != last_node_.end())
        last_used = seen->second;
    }
    if (last_used != best.node)
      best = std::ranges::min(best, estimate(request, last_used), {}, end_of);
    for (const Id block : request.blocks) last_node_[block.low] = best.node;
    return best;
  }

  void keep(const Request& request, Index& index, std::size_t reused) const {
    for (std::size_t i = request.blocks.size(); i-- > 0;)
      index.touch(request.blocks[i], i < reused);
    const u64 bytes = setting_.block_bytes();
    for (Id parent; const Id block : request.blocks) {
      if (index.find(block) == nullptr) {
        const auto victims = index.victims_for(parent, bytes);
        if (!victims) break;
        for (const Id victim : *victims) index.erase(victim);
        index.add(block, parent, {}, bytes, index.was_evicted_recently(block));
      }
      parent = block;
    }
  }

  void serve(const Request& request) {
    const Service service = route(request);
    const std::int64_t blocks = std::ssize(service.tiers);
    for (std::int64_t i = 0; i < blocks; ++i) {
      totals_.hits[service.tiers[i]] +=
          static_cast<double>(token_at(request, i + 1) - token_at(request, i));
    }
    if (blocks > 0)
      ++totals_.decisions[planning::name_of_decision(service.computed_blocks, blocks)];
    totals_.tokens += static_cast<double>(request.tokens);
    totals_.prefill += setting_.prefill(0, request.tokens);
    totals_.computed += service.computing;
    totals_.first_tokens.push_back(service.seconds);
    const double start = std::max(free_at_[service.node], request.seconds);
    totals_.waiting += start - request.seconds;
    free_at_[service.node] = start + service.seconds;
    for (std::size_t tier = 0; tier < indexes_.size(); ++tier)
      keep(request, index_of(tier, service.node), blocks);
  }

  const Setting& setting_;
  /// Indexed by tier and then by node. A shared tier has one index for all nodes.
  std::vector<std::vector<Index>> indexes_;
  std::vector<double> free_at_;
  std::unordered_map<u64, std::size_t> last_node_;
  Totals totals_;
};

ModelledTier tier_in(const std::string& spec, Question& question,
                     const planning::Machine& machine) {
  const std::size_t colon = spec.find(':');
  ModelledTier tier{fold_case(spec.substr(0, colon)), 0, {}};
  const planning::Processor gpu = machine.weakest();
  const planning::Link memory{"memory", planning::Link::Kind::kNvlink,
                              gpu.roofline.bytes_per_second, 0, gpu.origin};
  if (tier.name == "gpu") {
    tier.link = memory;
  } else if (tier.name == "ram") {
    tier.link = machine.slowest_slot().value_or(memory);
  } else if (tier.name == "disk") {
    tier.link = machine.disk.value_or(planning::link_named("NVMe"));
  } else if (tier.name == "pool") {
    planning::Link usual = planning::link_named("100Gbps");
    usual.origin = planning::kAssumed;
    tier.link = question.link(machine, machine.network.value_or(usual));
  } else {
    Question::refuse("tier", "it is gpu:SIZE, ram:SIZE, disk:SIZE or pool:SIZE");
  }
  try {
    tier.capacity = parse_bytes(colon == std::string::npos ? "" : spec.substr(colon + 1));
  } catch (const Error& error) {
    Question::refuse("tier", error.what());
  }
  if (tier.capacity == 0) Question::refuse("tier", "its size must be above 0");
  question.note(tier.name + " tier", tier.capacity,
                format_bytes(tier.capacity) + (tier.is_shared() ? " in all, at " : " a node, at ") +
                    format_rate(tier.link.bytes_per_second),
                tier.link.origin);
  return tier;
}

Setting setting_of(Question& question, const std::vector<std::string>& tiers) {
  Setting setting{question.model(), question.machine()};
  setting.codec = question.codec(setting.model.kv_dtype, setting.machine);
  setting.block_tokens = std::llround(question.count("block-tokens", 512, 1 << 20));
  setting.nodes = std::llround(question.count("nodes", 1, kMostNodes));
  const std::string policy = question.has("policy") ? fold_case(question.text("policy")) : "reuse";
  if (policy != "lru" && policy != "reuse") Question::refuse("policy", "it is reuse or lru");
  if (policy == "lru") setting.reuse_weight = 1;
  for (const std::string& spec : tiers)
    setting.tiers.push_back(tier_in(spec, question, setting.machine));
  const auto rank = [](const ModelledTier& tier) {
    return std::string_view("gpu ram disk pool").find(tier.name);
  };
  std::ranges::sort(setting.tiers, {}, rank);
  if (std::ranges::adjacent_find(setting.tiers, {}, rank) != setting.tiers.end())
    Question::refuse("tier", "name each kind once");
  return setting;
}

std::string plot(const Setting& setting, const std::vector<Request>& requests) {
  planning::Chart hits{"Reuse",
                       "Capacity of all tiers and nodes, GiB",
                       "Share of input tokens",
                       false,
                       {{"hit rate", {}}, {"prefill saved", {}}}};
  planning::Chart times{"Time to first token (modelled)",
                        hits.x_label,
                        "Seconds",
                        false,
                        {{"mean", {}}, {"median", {}}}};
  for (int power = -6; power <= 4; ++power) {
    Setting scaled = setting;
    for (ModelledTier& tier : scaled.tiers)
      tier.capacity = static_cast<u64>(std::min(std::ldexp(tier.capacity, power), 0x1p62));
    const Totals totals = Simulation(scaled).run(requests);
    const double x = scaled.total_capacity() / 0x1p30;
    hits.series[0].points.emplace_back(x, totals.hit_rate());
    hits.series[1].points.emplace_back(x, 1 - totals.computed / totals.prefill);
    times.series[0].points.emplace_back(x, totals.mean_first_token());
    times.series[1].points.emplace_back(x, totals.first_token_at(0.5));
  }
  return planning::draw({hits, times});
}

}  // namespace

const std::vector<planning::Option>& replay_options() {
  static const std::vector<planning::Option> kOptions = planning::with_common_options({
      {"codec", "SPEC", "The store's codec (default: raw)"},
      {"ratio", "NUMBER", "The codec's ratio on your data"},
      {"nodes", "N", "Machines, which share the pool and nothing else (default: 1; at most 1000)"},
      {"link", "LINK", "To the pool, such as 25Gbps (default: the machine's, or 100Gbps)"},
      {"link-latency", "TIME", "Such as 200us"},
      {"block-tokens", "N", "Tokens for each of the trace's hash_ids (default: 512)"},
      {"policy", "NAME", "reuse, which is the store's, or lru to compare with"},
  });
  return kOptions;
}

Answer replay(const std::filesystem::path& trace, const std::vector<std::string>& tiers,
              const PlanOptions& options, bool plots) {
  Question question(options, replay_options());
  const Setting setting = setting_of(question, tiers);
  const std::vector<Request> requests = read_trace(trace, setting.block_tokens);
  const Totals totals = Simulation(setting).run(requests);

  const auto percent = [](double share) { return format_number(100 * share) + "%"; };
  Table table{{"Requests", std::to_string(requests.size())},
              {"Hit rate", percent(totals.hit_rate()) + " of input tokens"}};
  Json::Members by_tier;
  for (std::size_t i = 0; i < totals.hits.size(); ++i) {
    by_tier.emplace_back(setting.tiers[i].name, totals.hits[i] / totals.tokens);
    table.push_back({"  from " + setting.tiers[i].name, percent(totals.hits[i] / totals.tokens)});
  }
  const Json::Members decisions(totals.decisions.begin(), totals.decisions.end());
  for (const auto& [name, count] : totals.decisions)
    table.push_back({"Hits decided as " + name, std::to_string(count)});
  const double saved = totals.prefill - totals.computed;
  table.push_back(
      {"Prefill saved", format_seconds(saved) + ", " + percent(saved / totals.prefill)});
  table.push_back({"First token", "mean " + format_seconds(totals.mean_first_token()) +
                                      ", median " + format_seconds(totals.first_token_at(0.5)) +
                                      ", p99 " + format_seconds(totals.first_token_at(0.99))});
  table.push_back({"  without a store", "mean " + format_seconds(totals.mean(totals.prefill))});
  table.push_back({"Queueing before that", "mean " + format_seconds(totals.mean(totals.waiting))});
  Answer answer = question.answer(
      {{"requests", requests.size()},
       {"hit_rate", totals.hit_rate()},
       {"hit_rate_by_tier", Json::object(by_tier)},
       {"decisions", Json::object(decisions)},
       {"block_bytes", setting.block_bytes()},
       {"prefill_saved_seconds", saved},
       {"prefill_saved_share", saved / totals.prefill},
       {"first_token_seconds", Json::object({{"mean", totals.mean_first_token()},
                                             {"median", totals.first_token_at(0.5)},
                                             {"p99", totals.first_token_at(0.99)},
                                             {"mean_without_store", totals.mean(totals.prefill)}})},
       {"mean_queue_seconds", totals.mean(totals.waiting)}},
      format_table(table));
  if (plots) answer.svg = plot(setting, requests);
  return answer;
}

}  // namespace widelane::storage
