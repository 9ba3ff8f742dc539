// A model on one card that is too small for it. The weights are placed as widelane.torch's
// offload_weights places them, and docs/weights.md describes that.
#include <algorithm>
#include <array>
#include <cmath>

#include "core/units.hpp"
#include "plan/calls.hpp"
#include "plan/split.hpp"

namespace widelane::planning {
namespace {

constexpr double kMebibyte = 1 << 20;
// The most that crosses in one copy, and the size of the buffer that receives such copies.
constexpr double kSegmentBytes = 128 * kMebibyte;
constexpr double kRingBytes = 512 * kMebibyte;
// An embedding table is read in frames of this size.
constexpr double kLookupFrameBytes = 4 * kMebibyte;
constexpr double kLeastHeadGainBytes = 32 * kMebibyte;
// What `lossless` makes of real weights.
constexpr double kBFloat16Ratio = 1.495;
constexpr double kOtherFloatRatio = 1.18;
// Real weights may shrink less than those that were measured.
constexpr double kPinnedMargin = 1.1;
constexpr double kMostPinnedShare = 0.9;
// A host whose memory is not known is taken to let this much be pinned by default.
constexpr double kSurePinnedBytes = 16 * 0x1p30;

/// What Python takes for each use of a Matrix, in units of Machine::python_layer_seconds.
struct PythonCost {
  double decoding;
  /// What streaming adds to that.
  double copying;
};

constexpr PythonCost kDenseMatrix{0.13, 0.2};
// Python first waits for the router, and then finds and copies each chosen expert.
constexpr PythonCost kExpertsMatrix{0.5, 0.35};

/// Weights that are placed alike.
struct Group {
  /// How many of them a pass uses. A layer's experts count as one.
  double matrices = 0;
  double raw_bytes = 0;
  double coded_bytes = 0;
  /// The share of them that crosses the link when it is used.
  double streamed = 0;
};

/// The share of a weight that is read if each of `rows` tokens chooses `each` of it. From a half
/// on, all of it is.
double share_read(double each, double rows) {
  const double chosen = 1 - std::pow(1 - each, rows);
  return chosen > 0.5 ? 1 : chosen;
}

class Placement {
 public:
  Placement(const Model& model, const CodecCost& codec) : model_(model), codec_(codec) {
    const double table = model.embedding_parameters * model.other_bits / 8;
    plain_ = (model.other_parameters * model.other_bits / 8) - table;
    tables_ = {.raw_bytes = table, .coded_bytes = table / exact_ratio(model.other_bits)};
    for (const Matrix& matrix : model.matrices) {
      const double bytes = matrix.parameters() * matrix.bits / 8;
      Group& group = matrix.experts > 1 ? experts_ : dense_;
      if (matrix.part != Matrix::Part::kRouter) group.matrices += matrix.layers * matrix.uses;
      group.raw_bytes += bytes;
      group.coded_bytes += bytes / ratio_of(matrix);
      if (matrix.part == Matrix::Part::kHead) {
        head_ = {.matrices = 1, .raw_bytes = bytes, .coded_bytes = bytes / ratio_of(matrix)};
      } else {
        largest_beside_head_ = std::max(largest_beside_head_, bytes / matrix.layers);
      }
      if (matrix.experts > 1)
        largest_expert_ = std::max(largest_expert_, bytes / matrix.layers / matrix.experts);
    }
    // A table in the shape of the head is decoded one segment at a time.
    const double decoded_table = table == head_.raw_bytes ? std::min(table, kSegmentBytes) : table;
    largest_beside_head_ = std::max(largest_beside_head_, decoded_table);
    largest_ = std::max(largest_beside_head_, head_.raw_bytes);
  }

  [[nodiscard]] double least_budget() const {
    return std::min(model_.weight_bytes(), plain_ + working() + 3 * segment());
  }

  void fit(double budget) {
    leave_head_uncoded_if_it_pays(budget);
    const double raw = tables_.raw_bytes + experts_.raw_bytes + dense_.raw_bytes;
    const double coded = tables_.coded_bytes + experts_.coded_bytes + dense_.coded_bytes;
    const double room = budget - plain_ - working();
    if (plain_ + raw <= budget && !is_lossy()) {
      held_ = plain_ + raw;
      decoded_share_ = 0;
    } else if (coded <= room) {
      // Weights are coded only until the rest fit raw.
      held_ = is_lossy() ? plain_ + working() + coded : budget;
      if (!is_lossy()) decoded_share_ = (raw - room) / (raw - coded);
    } else {
      held_ = budget;
      double excess = coded - room + std::max(3 * segment(), std::min(kRingBytes, room / 16));
      for (Group* group : {&tables_, &experts_, &dense_}) {
        const double own = std::min(excess, group->coded_bytes);
        if (own > 0) group->streamed = own / group->coded_bytes;
        excess -= own;
        host_bytes_ += own;
      }
    }
  }

  [[nodiscard]] double held_bytes() const { return held_; }
  [[nodiscard]] double host_bytes() const { return host_bytes_; }

  /// A pass over `tokens` new tokens, on a link of `rate`. Python launches a layer in
  /// `layer_seconds`.
  [[nodiscard]] StepTime pass(const Job& job, double past, double tokens, const Processor& gpu,
                              double layer_seconds, double rate) const {
    const double rows = job.batch * tokens;
    const double chosen = share_of_experts_read(rows);
    const double looked_up =
        share_read(kLookupFrameBytes / std::max(tables_.raw_bytes, kLookupFrameBytes), rows);
    const double decoded = decoded_share_ * (dense_.raw_bytes + chosen * experts_.raw_bytes +
                                             looked_up * tables_.raw_bytes);
    // A weight that is not coded is still copied out of the buffer that received it.
    const double decoding = std::max(decoded / codec_.decode_bytes_per_second,
                                     2 * decoded / gpu.roofline.bytes_per_second);
    // The GPU idles while Python, which has waited for it, queues the decoding of the experts.
    const double idling = python_layers(experts_, kExpertsMatrix) * layer_seconds;
    const double launching =
        (job.eager_python_layers() + python_layers(dense_, kDenseMatrix)) * layer_seconds;
    const double busy =
        idling + std::max(job.eager_kernel_seconds(gpu, past, tokens) + decoding, launching);
    const double dense = dense_.streamed * dense_.coded_bytes / rate;
    const double experts = experts_.streamed * chosen * experts_.coded_bytes / rate;
    const double tables = tables_.streamed * looked_up * tables_.coded_bytes / rate;
    // Weights are copied ahead of their use, except those that the tokens or a router choose.
    const double seconds =
        tables + (chosen < 1 ? std::max(busy, dense) + experts : std::max(busy, dense + experts));
    return {seconds, seconds - busy};
  }

 private:
  /// An uncoded output head may cost less than the room to decode it. This models the rule of
  /// python/widelane/torch/_weights/working_memory.py.
  void leave_head_uncoded_if_it_pays(double budget) {
    const double gain = largest_ - largest_beside_head_ - (head_.raw_bytes - head_.coded_bytes);
    const double least = plain_ + head_.raw_bytes + largest_beside_head_ + 4 * segment();
    if (is_lossy() || gain < kLeastHeadGainBytes || least > budget) return;
    plain_ += head_.raw_bytes;
    dense_.matrices -= head_.matrices;
    dense_.raw_bytes -= head_.raw_bytes;
    dense_.coded_bytes -= head_.coded_bytes;
    largest_ = largest_beside_head_;
  }

  [[nodiscard]] bool is_lossy() const { return Codec::parse(codec_.spec).is_lossy(); }
  /// An expert crosses whole, and a frame may be a little larger than its values.
  [[nodiscard]] double segment() const {
    return 1.05 * std::max(std::min(largest_, kSegmentBytes), largest_expert_);
  }
  /// The weight in use, and the decoder's own memory.
  [[nodiscard]] double working() const { return largest_ + segment(); }

  [[nodiscard]] double python_layers(const Group& group, const PythonCost& cost) const {
    return group.matrices * (decoded_share_ * cost.decoding + group.streamed * cost.copying);
  }

  [[nodiscard]] double exact_ratio(double bits) const {
    if (codec_.spec == "raw" || bits < 8) return 1;
    const bool is_bfloat16 = model_.dtype == DType::kBFloat16 && bits >= 16;
    return is_bfloat16 ? kBFloat16Ratio : kOtherFloatRatio;
  }

  [[nodiscard]] double ratio_of(const Matrix& matrix) const {
    return is_lossy() && matrix.bits >= 16 ? codec_.ratio : exact_ratio(matrix.bits);
  }

  [[nodiscard]] double share_of_experts_read(double rows) const {
    const auto sparse = std::ranges::find_if(
        model_.matrices, [](const Matrix& matrix) { return matrix.experts > 1; });
    if (sparse == model_.matrices.end()) return 1;
    return share_read(sparse->active / sparse->experts, rows);
  }

  const Model& model_;
  const CodecCost& codec_;
  Group tables_, experts_, dense_;
  /// The output head, which is one of `dense_` unless it stays uncoded.
  Group head_;
  /// Norms, biases and the like, which stay on the card as they are.
  double plain_ = 0;
  double largest_ = 0;
  double largest_beside_head_ = 0;
  double largest_expert_ = 0;
  double held_ = 0;
  double host_bytes_ = 0;
  /// The share of the weights that is decoded when it is used.
  double decoded_share_ = 1;
};

std::string mebibytes(double bytes) {
  return "\"" + std::to_string(std::llround(bytes / kMebibyte)) + "MiB\"";
}

}  // namespace

Split streamed_split(const Job& job, const Machine& machine, int card, const CodecCost& codec,
                     bool knows_host) {
  const Model& model = job.model;
  const Processor& gpu = machine.cards[card].processor;
  const std::optional<Link>& slot = machine.cards[card].slot;
  if (!slot) return {.obstacle = "it needs a GPU"};
  if (std::string why = obstacle_to_transformers(model); !why.empty()) return {.obstacle = why};
  // These libraries keep their weights in subclasses of torch.Tensor.
  constexpr std::array kRefused{"bitsandbytes", "hqq", "quanto", "torchao"};
  if (!has_calls(model) || std::ranges::find(kRefused, model.quantisation) != kRefused.end())
    return {.obstacle = "offload_weights does not take " + model.quantisation + " weights"};
  if (!Codec::parse(codec.spec).knows_size() && codec.spec != "lossless")
    return {.obstacle = "weights take raw, lossless or fixed:BITS"};

  const CodecCost own = cost_on(gpu, codec, model, machine);
  Placement placement(model, own);
  const double beside = job.cache_bytes(model) + job.eager_working_bytes();
  if (std::string lack = lack_of_room(beside + placement.least_budget() + kMebibyte, gpu);
      !lack.empty())
    return {.obstacle = lack};
  const double budget =
      std::floor((kUsableShare * gpu.memory_bytes - beside) / kMebibyte) * kMebibyte;
  placement.fit(budget);
  const double host = machine.cpu.memory_bytes;
  if (placement.host_bytes() > kMostPinnedShare * host) {
    return {.obstacle = "it needs " + format_size(placement.host_bytes()) + " of the host's " +
                        format_size(host) + (knows_host ? "" : ", which --host-memory changes")};
  }

  Split split{.cards = {card},
              .memory_bytes = {beside + placement.held_bytes()},
              .host_bytes = placement.host_bytes()};
  split.time(job, [&](double past, double tokens) {
    return placement.pass(job, past, tokens, gpu, machine.python_layer_seconds,
                          payload_rate(*slot));
  });
  split.call = "import widelane.torch; ";
  // By default, Widelane pins at most half of the host's memory.
  const double pinned = kPinnedMargin * split.host_bytes;
  if (pinned > (knows_host ? host / 2 : kSurePinnedBytes))
    split.call += "widelane.set_pinned_limit(" + mebibytes(pinned) + "); ";
  split.call += "widelane.torch.offload_weights(model, " + mebibytes(budget) + ", \"" + codec.spec +
                (card == 0 ? "\")" : "\", device=\"cuda:" + std::to_string(card) + "\")");
  return split;
}

}  // namespace widelane::planning
