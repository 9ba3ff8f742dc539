// The ways to run a model that `plan split` compares.
#pragma once

#include <string>
#include <vector>

#include "plan/machine.hpp"
#include "plan/model.hpp"
#include "plan/tensor_parallel.hpp"

namespace widelane::planning {

/// A plan may fill this share of a card, as vLLM does. CUDA and fragmentation take the rest.
inline constexpr double kUsableShare = 0.92;

/// A batch of requests: a prompt of `tokens` each, and then `output` tokens, one at a time.
struct Job {
  Model model;
  double batch;
  double tokens;
  double output;

  /// The cache of `part`, which is the model or a shard of it, at the requests' end.
  [[nodiscard]] double cache_bytes(const Model& part) const {
    return batch * (part.kv_bytes(tokens + output) + part.state_bytes);
  }
  /// The activations of the prompts under transformers, which fuses no operators.
  [[nodiscard]] double eager_working_bytes() const {
    return 1.5 * model.working_bytes(batch * tokens);
  }
  /// The kernels of a pass under transformers, whose norms, RoPE and activations are not fused.
  [[nodiscard]] double eager_kernel_seconds(const Processor& card, double past,
                                            double new_tokens) const;
  /// What Python takes to launch those kernels, in units of Machine::python_layer_seconds.
  [[nodiscard]] double eager_python_layers() const;
};

/// One way to run a job, with one codec.
struct Split {
  /// Why it cannot run. If that is not empty, the other fields are.
  std::string obstacle{};
  std::vector<int> cards{};
  /// What each of those cards needs.
  std::vector<double> memory_bytes{};
  /// Pinned memory on the host.
  double host_bytes = 0;
  StepTime prefill{};
  StepTime decode{};
  std::string call{};

  [[nodiscard]] double request_seconds(const Job& job) const {
    return prefill.seconds + job.output * decode.seconds;
  }

  /// Times the prefill and a token in the middle of the output, by `step(past, tokens)`.
  template <class Step>
  void time(const Job& job, const Step& step) {
    prefill = step(0.0, job.tokens);
    decode = step(job.tokens + job.output / 2, 1.0);
  }
};

/// Empty if a plan may put `needed` bytes on the card, or else a sentence that says why not.
std::string lack_of_room(double needed, const Processor& card);

/// The cost of `codec` on another of the machine's cards. The ratio stays, since it may be given.
CodecCost cost_on(const Processor& card, const CodecCost& codec, const Model& model,
                  const Machine& machine);

/// `offload_weights` on one card. `knows_host` says whether the host's memory is more than assumed.
Split streamed_split(const Job& job, const Machine& machine, int card, const CodecCost& codec,
                     bool knows_host);
/// `attach`, with consecutive layers on each card.
Split layer_split(const Job& job, const Machine& machine, const CodecCost& codec);

}  // namespace widelane::planning
