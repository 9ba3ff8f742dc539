// The constants are from `bench/collectives.py`, whose results are in docs/benchmarks.md.
#include "plan/tensor_parallel.hpp"

#include <algorithm>
#include <cmath>

#include "collectives/piece_sizes.hpp"
#include "widelane/collectives.hpp"

namespace widelane::planning {
namespace {

// Copies reach this share of a link's signalling rate, and this share of that when both directions
// are busy.
constexpr double kPayloadShare = 0.87;
constexpr double kDuplexShare = 0.75;
// A small sum is one kernel, which writes and reads host memory at a share of a copy's speed.
constexpr double kKernelSeconds = 5e-6;
constexpr double kKernelShare = 0.45;
// A large sum goes in pieces, by the copy engines.
constexpr double kPiecesSeconds = 33e-6;
// The link idles for so long between two copies.
constexpr double kCopySeconds = 5e-6;
// A product with twice as many rows is computed in slices, each sent while the next is computed.
constexpr double kSliceRows = 512;

/// The all-reduce of a hidden state among a machine's cards.
class Sum {
 public:
  Sum(const Machine& machine, double bytes)
      : fabric_(machine), gpu_(machine.weakest().roofline), ranks_(machine.gpus()), bytes_(bytes) {}

  /// The time that it adds to the product that makes its terms. The ranks time every way when they
  /// start, and take the fastest. `product` is the time that it may overlap, in `slices` parts.
  [[nodiscard]] double seconds(const CodecCost& codec, double product, double slices) const {
    double least = std::numeric_limits<double>::infinity();
    if (fabric_.direct > 0) least = delay() + kKernelSeconds + gathered() / fabric_.direct;
    if (fabric_.one_way == 0) return least;
    if (ranks_ > kMaxRanks) return std::min(least, in_pieces({"raw"}, 0, 1));
    if (bytes_ <= kMaxDirectBytes) {
      // Each rank reads all the others' terms.
      const double rate = kKernelShare * fabric_.one_way / fabric_.sharers;
      least = std::min(least, delay() + kKernelSeconds + bytes_ * (ranks_ - 1) / rate);
    }
    least = std::min(least, in_pieces({"raw"}, product, slices));
    if (bytes_ < kLeastCodedCollectiveBytes) return least;
    return std::min(least, in_pieces(codec, product, slices));
  }

 private:
  /// What a link with a long latency adds to the fixed times above.
  [[nodiscard]] double delay() const {
    return std::max(0.0, fabric_.latency_seconds - kLocalLatency);
  }

  /// The bytes that reach each rank: its part of the others' terms, and then their sums.
  [[nodiscard]] double gathered() const { return 2 * bytes_ * (ranks_ - 1) / ranks_; }

  [[nodiscard]] double in_pieces(const CodecCost& codec, double product, double slices) const {
    // Among more than two ranks, each rank sums one piece of every round.
    const double shards = ranks_ == 2 ? 1 : ranks_;
    const double own = bytes_ / shards;
    const auto most_piece =
        static_cast<double>(collectives::default_piece_bytes(static_cast<u32>(ranks_)));
    const double wanted = std::clamp<double>(own / collectives::kLeastWantedPieceBytes, 1,
                                             collectives::kWantedRounds);
    const double rounds = std::max(wanted, own / most_piece);
    const double arrivals = rounds * gathered() / own;
    // Both directions are busy, except while the first round goes up and the last comes down.
    const double raw_wire =
        ((rounds - 1) * gathered() / fabric_.duplex + (bytes_ + gathered()) / fabric_.one_way) /
        rounds;
    const double wire = (raw_wire / codec.ratio + arrivals * kCopySeconds) * fabric_.sharers;
    // With a lossy codec, a rank decodes its own term too, so that all ranks get the same sum.
    const double decoded = gathered() + (Codec::parse(codec.spec).is_lossy() ? bytes_ : 0);
    const double kernels = bytes_ / codec.encode_bytes_per_second +
                           decoded / codec.decode_bytes_per_second + gpu_.seconds(0, 3 * bytes_) +
                           arrivals * codec.latency_seconds;
    const double fixed = 2 * delay() + kPiecesSeconds + codec.latency_seconds;
    const double alone = std::max(wire, kernels) + std::min(wire, kernels) / rounds;
    if (product == 0) return fixed + alone;
    // The link works beside the product, but the kernels take its SMs.
    const double beside = kernels + std::max(wire - product * (1 - 1 / slices), wire / slices);
    return fixed + std::min(alone, beside);
  }

  Fabric fabric_;
  Roofline gpu_;
  double ranks_;
  double bytes_;
};

bool divides(double cards, double count) { return std::fmod(count, cards) == 0; }

/// A card's part of a matrix holds whole groups of the weights that share a scale. Such a group is
/// taken to have 128 inputs, as it usually does.
double least_inputs(const Matrix& matrix, const Model& model) {
  constexpr double kGroup = 128;
  const bool has_blocks = model.quantisation == "fp8" && matrix.bits > 8;
  const bool has_groups = has_blocks || model.quantisation == "awq" || model.quantisation == "gptq";
  return has_groups && matrix.bits < 16 && divides(kGroup, matrix.inputs) ? kGroup : 1;
}

}  // namespace

double payload_rate(const Link& link) {
  return link.bytes_per_second * (link.origin == kMeasured ? 1 : kPayloadShare);
}

Fabric::Fabric(const Machine& machine) {
  if (const std::optional<Link> slot = machine.slowest_slot()) {
    one_way = payload_rate(*slot);
    const double measured = slot->duplex_bytes_per_second;
    duplex = measured > 0 ? std::min(measured, one_way) : kDuplexShare * one_way;
    latency_seconds = slot->latency_seconds;
    sharers = std::max(1.0, 1.0 * machine.gpus() / machine.uplinks);
  }
  if (!machine.between_gpus) return;
  const double between = payload_rate(*machine.between_gpus);
  latency_seconds = machine.between_gpus->latency_seconds;
  if (between > one_way) direct = between;
  one_way = std::min(one_way, between);
  duplex = std::min(duplex, between);
}

std::optional<Model> shard_of(const Model& model, int cards) {
  Model shard = model;
  for (Attention& kind : shard.attention) {
    // With more cards than KV heads, several cards hold copies of one head.
    const bool splits_kv = divides(cards, kind.kv_heads) || divides(kind.kv_heads, cards);
    if (!divides(cards, kind.heads) || !splits_kv) return {};
    const double own = std::max(1.0, kind.kv_heads / cards);
    kind.cached_values *= own / kind.kv_heads;
    kind.borrowed_values *= own / kind.kv_heads;
    kind.kv_heads = own;
    kind.heads /= cards;
  }
  for (Matrix& matrix : shard.matrices) {
    if (matrix.part == Matrix::Part::kRouter) continue;
    const bool by_inputs = matrix.is_output_projection;
    if (by_inputs && !divides(cards * least_inputs(matrix, model), matrix.inputs)) return {};
    (by_inputs ? matrix.inputs : matrix.outputs) /= cards;
  }
  shard.embedding_parameters /= cards;
  shard.other_parameters -= model.embedding_parameters - shard.embedding_parameters;
  shard.state_bytes /= cards;
  shard.recurrent_flops_per_token /= cards;
  return shard;
}

double sum_seconds(const Model& shard, const Machine& machine, const CodecCost& codec,
                   double rows) {
  if (machine.gpus() == 1) return 0;
  const Sum sum(machine, rows * shard.hidden * shard.value_bytes());
  const Roofline gpu = machine.weakest().roofline;
  // A layer has two sums: after its attention, and after its feed-forward part. Only those that
  // follow a plain product overlap it.
  double total = 0;
  for (const Matrix::Part part : {Matrix::Part::kAttention, Matrix::Part::kFeedForward}) {
    double seconds = 0;
    bool overlaps = rows >= 2 * kSliceRows && shard.quantisation.empty();
    for (const Matrix& matrix : shard.matrices) {
      if (matrix.part != part || !matrix.is_output_projection) continue;
      const Timing each = product(rows, matrix.outputs, matrix.inputs, shard.value_bytes());
      seconds += matrix.layers * gpu.seconds(each.flops, each.bytes);
      overlaps &= matrix.experts == 1;
    }
    total +=
        shard.layers * sum.seconds(codec, overlaps ? seconds / shard.layers : 0, rows / kSliceRows);
  }
  return total;
}

}  // namespace widelane::planning
