#include "plan/split.hpp"

#include <algorithm>

#include "core/units.hpp"

namespace widelane::planning {
namespace {

/// What a part of a model costs under transformers, beyond a serving engine's fused kernels.
struct EagerCost {
  double kernels;
  /// How often those kernels read or write each value that passes through the part.
  double passes;
  /// In units of Machine::python_layer_seconds.
  double python_layers;
};

// These are from profiles of Llama, Qwen and OLMoE on an H100 and an H200.
constexpr EagerCost kLayer{16, 15, 0.58};
constexpr EagerCost kNorm{7, 14, 0.21};
// Choosing a token's experts, gathering it for each of them, and weighting and summing the results.
constexpr EagerCost kRouting{20, 29, 1.2};
// The passes over the feed-forward part's wider state.
constexpr double kInnerPasses = 6;
// Torch's pointwise kernels are bound by their instructions at this rate, if memory is faster.
constexpr double kPointwiseBytesPerSecondOfAnSm = 20e9;

/// The cost of the whole model. Its `passes` are over the hidden state.
EagerCost eager_cost(const Model& model) {
  EagerCost total{};
  const auto add = [&](const EagerCost& part, double count, double copies_of_a_token) {
    total.kernels += count * part.kernels;
    total.passes += count * copies_of_a_token * part.passes;
    total.python_layers += count * part.python_layers;
  };
  add(kLayer, model.layers, 1);
  add(kNorm, model.norms, 1);
  for (const Matrix& matrix : model.matrices) {
    if (matrix.part != Matrix::Part::kFeedForward || !matrix.is_output_projection) continue;
    total.passes += matrix.layers * matrix.active * kInnerPasses * matrix.inputs / model.hidden;
    if (matrix.experts > 1) add(kRouting, matrix.layers, matrix.active);
  }
  return total;
}

}  // namespace

double Job::eager_kernel_seconds(const Processor& card, double past, double new_tokens) const {
  Roofline pointwise = card.roofline;
  if (card.multiprocessors > 0) {
    pointwise.bytes_per_second =
        std::min(pointwise.bytes_per_second, kPointwiseBytesPerSecondOfAnSm * card.multiprocessors);
  }
  const EagerCost cost = eager_cost(model);
  const double bytes = cost.passes * batch * new_tokens * model.hidden * model.value_bytes();
  return card.roofline.seconds(model.operators(batch, past, new_tokens)) +
         pointwise.seconds({{"unfused", cost.kernels, 0, bytes / cost.kernels, 0.5}});
}

double Job::eager_python_layers() const { return eager_cost(model).python_layers; }

std::string lack_of_room(double needed, const Processor& card) {
  const double room = kUsableShare * card.memory_bytes;
  if (needed <= room) return {};
  return "it needs " + format_size(needed) + " on the " + card.name + ", which is " +
         format_size(needed - room) + " more than a program can use there";
}

CodecCost cost_on(const Processor& card, const CodecCost& codec, const Model& model,
                  const Machine& machine) {
  CodecCost cost = cost_of(Codec::parse(codec.spec), model.dtype, machine, card);
  cost.ratio = codec.ratio;
  return cost;
}

}  // namespace widelane::planning
