// The `calibrated` codec's entry points inside the library.
#pragma once

#include "codec/calibrated/binding.hpp"

namespace widelane {

KvFrame encode_kv_to_host(const calibrated::Binding& binding, const calibrated::Draft& draft,
                          Stream stream);
void decode_kv_from_host(const calibrated::Binding& binding, const KvFrame::State& frame,
                         Stream stream);

}  // namespace widelane
