// A model whose layers are shared out among cards, which work one after another.
#include <algorithm>
#include <cmath>

#include "core/units.hpp"
#include "plan/calls.hpp"
#include "plan/split.hpp"

namespace widelane::planning {
namespace {

// Smaller tensors cross by a plain copy, as in widelane.torch.attach.
constexpr double kLeastCodedBytes = 64 << 10;

/// A card with its layers, which are taken to be all of one size.
struct Stage {
  const Processor* card;
  /// What it holds however many layers it has: weights outside the layers, and activations.
  double fixed_bytes;
  /// How long a request would take if it had all the layers.
  double request_seconds;
  double layers = 1;
};

/// The weights that `attach` leaves on the first card: embeddings, the head and any vision tower.
double outer_bytes(const Model& model) {
  double bits = model.other_parameters * model.other_bits;
  for (const Matrix& matrix : model.matrices) {
    if (matrix.part == Matrix::Part::kHead) bits += matrix.parameters() * matrix.bits;
  }
  return bits / 8;
}

double crossing_seconds(double bytes, const Fabric& fabric, const CodecCost& codec) {
  // Through the host, a tensor goes up and comes down in overlapping pieces.
  const double through_host = fabric.sharers > 1 ? fabric.duplex : fabric.one_way;
  const double rate = std::max(through_host, fabric.direct);
  const double latency = 2 * fabric.latency_seconds;
  if (bytes < kLeastCodedBytes) return latency + bytes / rate;
  return latency + 2 * codec.latency_seconds +
         bytes / std::min({rate * codec.ratio, codec.encode_bytes_per_second,
                           codec.decode_bytes_per_second});
}

std::string call_of(const std::string& codec, const std::vector<double>& weight_bytes) {
  std::string devices;
  std::string shares;
  for (std::size_t index = 0; index < weight_bytes.size(); ++index) {
    const char* comma = index == 0 ? "" : ", ";
    devices += comma + ("\"cuda:" + std::to_string(index)) + "\"";
    shares += comma + std::to_string(std::max(1LL, std::llround(weight_bytes[index] / 0x1p20)));
  }
  return "import widelane.torch; widelane.torch.attach(model, \"" + codec + "\", devices=[" +
         devices + "], shares=[" + shares + "])";
}

}  // namespace

Split layer_split(const Job& job, const Machine& machine, const CodecCost& codec) {
  const Model& model = job.model;
  const double count = std::min<double>(machine.gpus(), model.layers);
  if (count < 2) return {.obstacle = "it needs two cards or more, and a layer for each"};
  if (std::string why = obstacle_to_transformers(model); !why.empty()) return {.obstacle = why};
  const double outer = outer_bytes(model);
  const double layer_weights = (model.weight_bytes() - outer) / model.layers;
  const double layer_bytes = layer_weights + job.cache_bytes(model) / model.layers;
  const auto memory_of = [&](const Stage& stage) {
    return stage.fixed_bytes + stage.layers * layer_bytes;
  };
  const auto room_of = [&](const Stage& stage) {
    return kUsableShare * stage.card->memory_bytes - memory_of(stage);
  };

  std::vector<Stage> stages;
  for (int index = 0; index < count; ++index) {
    const Processor& card = machine.cards[index].processor;
    const double prefill = job.eager_kernel_seconds(card, 0, job.tokens);
    const double token = job.eager_kernel_seconds(card, job.tokens + job.output / 2, 1);
    stages.push_back({&card, job.eager_working_bytes() + (index == 0 ? outer : 0),
                      prefill + job.output * token});
  }
  // Each further layer goes to the fastest card that has room, and among equals to the emptiest.
  for (auto left = std::llround(model.layers - count); left > 0; --left) {
    std::ranges::min_element(stages, {}, [&](const Stage& stage) {
      const bool is_full = room_of(stage) < layer_bytes;
      return std::tuple(is_full, is_full ? 0 : stage.request_seconds, -room_of(stage));
    })->layers += 1;
  }

  Split split;
  std::vector<double> weight_bytes;
  for (const Stage& stage : stages) {
    if (std::string lack = lack_of_room(memory_of(stage), *stage.card); !lack.empty())
      return {.obstacle = lack};
    weight_bytes.push_back(stage.layers * layer_weights + (split.cards.empty() ? outer : 0));
    split.cards.push_back(static_cast<int>(split.cards.size()));
    split.memory_bytes.push_back(memory_of(stage));
  }
  const Fabric fabric(machine);
  const double python = job.eager_python_layers() * machine.python_layer_seconds;
  split.time(job, [&](double past, double tokens) {
    double computing = 0;
    for (const Stage& stage : stages)
      computing +=
          job.eager_kernel_seconds(*stage.card, past, tokens) * stage.layers / model.layers;
    // The last card returns the hidden state to the first, which has the head.
    const double hidden = job.batch * tokens * model.hidden * model.value_bytes();
    const double crossing = count * crossing_seconds(hidden, fabric, codec);
    return StepTime{std::max(computing, python) + crossing, crossing};
  });
  if (has_calls(model)) split.call = call_of(codec.spec, weight_bytes);
  return split;
}

}  // namespace widelane::planning
