// The `calibrated` codec for tensors in host memory.
#pragma once

#include "codec/calibrated/binding.hpp"

namespace widelane::calibrated {

KvFrame encode_on_cpu(Binding& binding, Draft draft);
void decode_on_cpu(const Binding& binding, const KvFrame::State& frame);

}  // namespace widelane::calibrated
