#include "link/kv.hpp"

#include "codec/calibrated/on_cpu.hpp"
#include "codec/calibrated/rate.hpp"
#include "link/port.hpp"

namespace widelane {

KvFrame encode_kv_at(const Profile& profile, float step, std::span<const KvLayer> layers,
                     const KvTokens& tokens, Stream stream) {
  calibrated::Binding binding(profile, layers, false);
  const calibrated::Draft draft(binding, step, tokens);
  if (!binding.device.is_cuda()) return calibrated::encode_on_cpu(binding, draft);
  require_live(binding.device, stream);
  return encode_kv_to_host(binding, draft, stream);
}

KvFrame encode_kv(const Profile& profile, double bits, std::span<const KvLayer> layers,
                  const KvTokens& tokens, Stream stream) {
  const DType dtype = layers.empty() ? DType::kBFloat16 : layers.front().keys.dtype;
  return encode_kv_at(profile, calibrated::step_for(profile.state().contents, bits, dtype), layers,
                      tokens, stream);
}

void decode_kv(const Profile& profile, const KvFrame& frame, std::span<const KvLayer> layers,
               Stream stream) {
  calibrated::Binding binding(profile, layers, true);
  binding.follow(frame.state().header);
  if (!binding.device.is_cuda()) return calibrated::decode_on_cpu(binding, frame.state());
  require_live(binding.device, stream);
  decode_kv_from_host(binding, frame.state(), stream);
}

}  // namespace widelane
