// A language model as far as its costs go.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "plan/roofline.hpp"
#include "widelane/tensor.hpp"

namespace widelane::planning {

struct Matrix {
  enum class Part { kAttention, kFeedForward, kRouter, kHead };

  std::string name;
  Part part;
  double layers;
  double inputs;
  double outputs;
  /// A token passes through `active` of its copies.
  double experts = 1;
  double active = 1;
  double bits = 16;

  [[nodiscard]] double parameters() const { return layers * experts * inputs * outputs; }
};

/// The layers whose attention is alike.
struct Attention {
  double layers;
  double heads;
  /// In the cache, for each token and layer.
  double cached_values;
  /// A head's query and output together. Latent attention decodes in another form.
  double head_values;
  double decoding_head_values;
  /// Infinite for full attention.
  double window;
};

struct Model {
  std::string type;
  double layers = 0;
  double hidden = 0;
  std::vector<Matrix> matrices{};
  std::vector<Attention> attention{};
  /// Embeddings, norms, biases and a vision tower.
  double other_parameters = 0;
  double other_bits = 16;
  /// Of the recurrent layers together, for one sequence.
  double state_bytes = 0;
  double recurrent_flops_per_token = 0;
  DType dtype = DType::kBFloat16;
  DType kv_dtype = DType::kBFloat16;
  /// What has been left out of the count, in words.
  std::string omission{};

  [[nodiscard]] double parameters() const;
  [[nodiscard]] double active_parameters() const;
  [[nodiscard]] double weight_bytes() const;
  [[nodiscard]] double value_bytes() const { return static_cast<double>(size_of(dtype)); }
  /// Of the last `tokens` tokens of a sequence. A sliding layer keeps only its window.
  [[nodiscard]] double kv_bytes(double tokens) const;
  /// What `tokens` tokens that are computed at once need beside weights and caches.
  [[nodiscard]] double working_bytes(double tokens) const;

  /// All but attention, for `tokens` more in each of `batch` sequences.
  [[nodiscard]] Operators linear_operators(double batch, double tokens) const;
  /// With `past` tokens in each cache, which is `kv_ratio` times smaller than raw.
  [[nodiscard]] Operators attention_operators(double batch, double past, double tokens,
                                              double kv_ratio = 1) const;
  [[nodiscard]] Operators operators(double batch, double past, double tokens) const;
};

/// From a config.json or its folder. `weight_bits` replaces the dtype and any quantisation.
Model read_model(const std::filesystem::path& path, std::optional<double> weight_bits = {});

}  // namespace widelane::planning
