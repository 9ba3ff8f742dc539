// `plan split`: a model over several cards, split by layers or by tensor parallelism.
#include <algorithm>

#include "plan/question.hpp"

namespace widelane::planning {
namespace {

// Smaller transfers are not coded, as in widelane.distributed.
constexpr double kLeastCodedBytes = 64 << 10;

struct Deployment {
  Model model;
  Machine machine;
  Link link;
  double batch;

  /// The time of one transfer while `senders` cards send at once.
  [[nodiscard]] double transfer(double bytes, const CodecCost& codec, int senders) const {
    const bool shares = link.kind == Link::Kind::kPcie && senders > machine.uplinks;
    const double rate = link.bytes_per_second * (shares ? 1.0 * machine.uplinks / senders : 1);
    if (bytes < kLeastCodedBytes) return link.latency_seconds + bytes / rate;
    return link.latency_seconds + 2 * codec.latency_seconds +
           bytes / std::min({rate * codec.ratio, codec.encode_bytes_per_second,
                             codec.decode_bytes_per_second});
  }

  /// One step's seconds of computing, and its seconds of transfers.
  [[nodiscard]] std::pair<double, double> step(bool by_layer, const CodecCost& codec, double past,
                                               double tokens) const {
    const Operators operators = model.operators(batch, past, tokens);
    const double hidden = batch * tokens * model.hidden * model.value_bytes();
    const int cards = machine.gpus;
    if (by_layer)
      return {machine.gpu.roofline.seconds(operators), (cards - 1) * transfer(hidden, codec, 1)};
    // Each layer has two all-reduces. Each is a reduce-scatter and an all-gather, which both move
    // all but one card's part of the hidden state.
    return {machine.gpu.roofline.times(cards).seconds(operators),
            4 * model.layers * transfer(hidden * (cards - 1) / cards, codec, cards)};
  }
};

std::string call_of(bool by_layer, const std::string& spec, int cards) {
  if (!by_layer)
    return "WIDELANE_COLLECTIVES=" + spec + " vllm serve MODEL -tp " + std::to_string(cards);
  return "widelane.torch.attach(model, \"" + spec + "\", devices=range(" + std::to_string(cards) +
         "))";
}

}  // namespace

Answer answer_split(Question& question) {
  const Model model = question.model();
  const double tokens = question.count("tokens", 2048, kMostTokens);
  const double output = question.count("output-tokens", 256, kMostTokens);
  const double batch = question.count("batch", 1, kMostBatch);
  const Machine machine = question.machine(2);
  if (machine.gpus < 2) Question::refuse("gpus", "a split needs two or more");
  const Deployment deployment{model, machine, question.link(machine, machine.between_gpus), batch};
  const double needed =
      model.weight_bytes() + batch * (model.kv_bytes(tokens + output) + model.state_bytes);
  if (const auto lack = shortfall(needed, machine.gpu, machine.gpus); !lack.empty())
    throw Error(lack);

  std::vector<CodecCost> codecs{{"raw"}};
  if (question.has("codec")) {
    const CodecCost asked = question.codec(model.dtype, machine);
    if (Codec::parse(asked.spec).needs_context())
      Question::refuse("codec", "calibrated codes KV, not activations");
    if (asked.spec != "raw") codecs.push_back(asked);
  } else {
    if (question.has("ratio")) Question::refuse("ratio", "it needs --codec");
    for (const char* spec : {"lossless", "fixed:8", "fixed:6", "fixed:4"}) {
      codecs.push_back(question.codec(Codec::parse(spec), model.dtype, machine));
    }
  }

  Table table{{"Split", "Codec", "Prefill", "On the link", "A token", "Request", "Call"}};
  std::vector<Json> rows;
  std::pair<double, std::string> best{std::numeric_limits<double>::infinity(), ""};
  Json decision;
  for (const bool by_layer : {true, false}) {
    const std::string split = by_layer ? "layers" : "tensor parallel";
    for (const CodecCost& codec : codecs) {
      const auto [computing, sending] = deployment.step(by_layer, codec, 0, tokens);
      const auto [decoding, waiting] = deployment.step(by_layer, codec, tokens + output / 2, 1);
      const double request = computing + sending + output * (decoding + waiting);
      const std::string call = call_of(by_layer, codec.spec, machine.gpus);
      table.push_back({split, codec.spec, format_seconds(computing + sending),
                       format_seconds(sending), format_seconds(decoding + waiting),
                       format_seconds(request), call});
      rows.push_back(Json::object({{"split", split},
                                   {"codec", codec.spec},
                                   {"prefill_seconds", computing + sending},
                                   {"prefill_link_seconds", sending},
                                   {"decode_seconds", decoding + waiting},
                                   {"request_seconds", request},
                                   {"call", call}}));
      // A lossy codec is chosen only if it was named, and any codec only for a gain of 1%.
      const bool is_allowed = question.has("codec") || !Codec::parse(codec.spec).is_lossy();
      if (is_allowed && request < 0.99 * best.first) {
        best = {request, std::string(split).append(", ").append(codec.spec)};
        decision = rows.back();
      }
    }
  }
  return question.answer({{"best", decision}, {"options", Json::list(rows)}},
                         format_table(table) + "\nThe quickest request" +
                             (question.has("codec") ? "" : " without loss") + ": " + best.second +
                             ".\n");
}

}  // namespace widelane::planning
