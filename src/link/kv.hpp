// The `calibrated` codec as part of a transfer. `stack` owns the layers' memory, unless the caller
// does, and waits.
#pragma once

#include "codec/calibrated/binding.hpp"
#include "link/routes.hpp"

namespace widelane {

/// The frame takes the next place in the transfer's result.
void add_kv_encoding(Transfer::State& transfer, const Profile& profile, const Codec& codec,
                     std::span<const KvLayer> layers, const KvTokens& tokens, Stream stream,
                     Operand stack = {});
void add_kv_decoding(Transfer::State& transfer, const Profile& profile, const KvFrame& frame,
                     std::span<const KvLayer> layers, Stream stream, Operand stack = {});

/// A binding points into its profile, so the stages keep both.
struct BoundProfile {
  Profile profile;
  calibrated::Binding binding;
};
Stages kv_encoding_stages(const BoundProfile& bound, const calibrated::Draft& draft, Stream stream,
                          std::function<void(KvFrame)> deliver);
Stages kv_decoding_stages(const BoundProfile& bound, const KvFrame& frame, Stream stream,
                          Operands stack);

}  // namespace widelane
