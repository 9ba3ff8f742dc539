// What a config's quantization_config does to a model's sizes.
#pragma once

#include "core/json.hpp"
#include "plan/model.hpp"

namespace widelane::planning {

/// Sets the bits of each quantised matrix, scales and zero points included. The head, the routers
/// and the embeddings keep their dtype.
void quantise(Model& model, const Fields& quantisation);

}  // namespace widelane::planning
