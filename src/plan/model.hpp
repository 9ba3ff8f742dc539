// The description of a language model from which its FLOPs and bytes are computed.
#pragma once

#include <limits>
#include <string>
#include <vector>

#include "plan/roofline.hpp"
#include "widelane/tensor.hpp"

namespace widelane::planning {

inline constexpr double kUnlimited = std::numeric_limits<double>::infinity();
/// A token decays each value of a recurrent state, adds to it and reads it: three multiply-adds.
inline constexpr double kFlopsPerStateValue = 6;

struct Matrix {
  enum class Part { kAttention, kFeedForward, kRouter, kHead };

  std::string name;
  Part part;
  double layers;
  double inputs;
  double outputs;
  /// A mixture of experts has `experts` copies of the matrix, and a token passes through `active`.
  double experts = 1;
  double active = 1;
  double bits = 16;
  /// How often a token passes through it. That is above 1 where layers share their weights.
  double uses = 1;
  /// Whether it ends a layer's attention or feed-forward part, and so gives the hidden state.
  /// Tensor parallelism splits such a matrix by its inputs, and sums the results.
  bool is_output_projection = false;

  [[nodiscard]] double parameters() const { return layers * experts * inputs * outputs; }
};

/// A set of attention layers that have the same shape and window. A layer's indexer, and its
/// compressed cache beside a window, each count as one more such layer.
struct Attention {
  double layers;
  double heads;
  /// Tensor parallelism shares the cache out by these. Latent attention has one.
  double kv_heads;
  /// The values that each token adds to each layer's cache.
  double cached_values;
  /// The values in a head's query and output together, in prefill and in decoding. The two differ
  /// only for latent attention.
  double head_values;
  double decoding_head_values;
  /// Infinite for full attention.
  double window;
  /// For a layer that attends to an earlier layer's cache: the values that it reads there for each
  /// token. Its own `cached_values` are 0.
  double borrowed_values = 0;
  /// A compressed cache has one entry for this many tokens. `cached_values` is a token's share.
  double stride = 1;
  /// The most entries that a query attends to, if an indexer chooses them.
  double selected = kUnlimited;
};

/// How a compressed cache holds the tokens after its last whole group. Attention::cached_values
/// gives each of them an equal share of an entry, which this corrects.
struct UnfinishedGroup {
  /// The tokens in a whole group.
  double tokens;
  double entry_values;
  /// Whether a group gets its entry as it starts, rather than when it is whole.
  bool has_entry;
  /// The values that each token keeps in a buffer until then.
  double buffered_values;
};

struct Model {
  std::string type;
  /// The hub name, folder or GGUF file from which a program loads the model. Empty if none is
  /// known.
  std::string source{};
  /// How the weights are quantised, such as "awq" or "gguf". Empty if they are plain floats.
  std::string quantisation{};
  double layers = 0;
  double hidden = 0;
  std::vector<Matrix> matrices{};
  std::vector<Attention> attention{};
  /// Embeddings, norms, biases and a vision tower.
  double other_parameters = 0;
  double other_bits = 16;
  /// Those of `other_parameters` that are lookup tables, of which a token reads only one row.
  double embedding_parameters = 0;
  /// The number of RMS norms and layer norms that a token passes through.
  double norms = 0;
  /// The state of all recurrent layers together, for one sequence.
  double state_bytes = 0;
  double recurrent_flops_per_token = 0;
  DType dtype = DType::kBFloat16;
  DType kv_dtype = DType::kBFloat16;
  /// What has been left out of the count, in words.
  std::string omission{};
  /// Where the layers' sizes, the weights' bytes and the KV dtype are from, in words.
  std::string origin = "config";
  std::string weight_origin = "config";
  std::string kv_origin = "config";
  std::vector<UnfinishedGroup> unfinished_groups{};
  /// Whether the head is also the table of embeddings.
  bool ties_embeddings = false;
  /// Whether it also takes pictures, for which transformers has another loader.
  bool has_vision = false;

  /// A model without layers, all in one dtype.
  static Model of(const std::string& type, DType dtype);

  [[nodiscard]] double parameters() const;
  [[nodiscard]] double active_parameters() const;
  [[nodiscard]] double weight_bytes() const;
  [[nodiscard]] double value_bytes() const { return static_cast<double>(size_of(dtype)); }
  /// The KV bytes of a sequence's last `tokens` tokens. A sliding layer keeps only its window.
  [[nodiscard]] double kv_bytes(double tokens) const;
  /// The activation memory needed to compute `tokens` tokens at once.
  [[nodiscard]] double working_bytes(double tokens) const;

  /// Every operator except attention, for `tokens` new tokens in each of `batch` sequences.
  [[nodiscard]] Operators linear_operators(double batch, double tokens) const;
  /// The attention operators, with `past` tokens in each cache, compressed by `kv_ratio`.
  [[nodiscard]] Operators attention_operators(double batch, double past, double tokens,
                                              double kv_ratio = 1) const;
  [[nodiscard]] Operators operators(double batch, double past, double tokens) const;
};

}  // namespace widelane::planning
