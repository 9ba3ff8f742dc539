// The `calibrated` codec's entry points inside the library.
#pragma once

#include "codec/calibrated/binding.hpp"

namespace widelane {

/// encode_kv() with the step itself, for a calibration that is measuring what each step takes.
KvFrame encode_kv_at(const Profile& profile, float step, std::span<const KvLayer> layers,
                     const KvTokens& tokens, Stream stream);

KvFrame encode_kv_to_host(const calibrated::Binding& binding, const calibrated::Draft& draft,
                          Stream stream);
void decode_kv_from_host(const calibrated::Binding& binding, const KvFrame::State& frame,
                         Stream stream);

}  // namespace widelane
