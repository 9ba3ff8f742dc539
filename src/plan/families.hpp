// What a config's model_type implies, and its fields do not say.
#pragma once

#include <string_view>

#include "core/json.hpp"

namespace widelane::planning {

enum Trait : unsigned {
  kTiesEmbeddings = 1U << 0,  ///< Unless the config says otherwise.
  kNeedsHeadDim = 1U << 1,    ///< head_dim does not default to hidden size / heads.
  kQkvBias = 1U << 2,
  kAllBiases = 1U << 3,
  kHeadNorms = 1U << 4,  ///< A norm on each head's query and key.
  kWideNorms = 1U << 5,  ///< A norm on all heads' queries and keys together.
  kFourNorms = 1U << 6,
  kLayerNorms = 1U << 7,  ///< The norms have a bias.
  kUngated = 1U << 8,
  kOutputGate = 1U << 9,
  kSwitchedWindow = 1U << 10,  ///< use_sliding_window applies from max_window_layers on.
  kSharedGate = 1U << 11,      ///< A shared expert, behind a gate of one output.
  kLatent = 1U << 12,
};

struct Family {
  std::string_view type;
  unsigned traits = 0;
  /// If the config has no layer_types, every `period`th layer has full attention.
  int period = 0;

  [[nodiscard]] bool has(Trait trait) const { return (traits & trait) != 0; }
};

/// The family of a config's model_type. Throws if that type's layers are not known.
const Family& family_of(const Fields& config);

/// The parameter count of a vision tower, or 0 if its kind is not known.
double vision_parameters(const Fields& vision, double text_hidden);

}  // namespace widelane::planning
