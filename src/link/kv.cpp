#include "link/kv.hpp"

#include "codec/calibrated/on_cpu.hpp"
#include "codec/calibrated/rate.hpp"
#include "core/inside.hpp"
#include "link/port.hpp"

namespace widelane {

namespace {

KvFrame encode_by(KvCoder coder, const Profile& profile, float step,
                  std::span<const KvLayer> layers, const KvTokens& tokens, Stream stream) {
  calibrated::Binding binding(profile, layers, false);
  const calibrated::Draft draft(binding, step, coder, tokens);
  if (!binding.device.is_cuda()) return calibrated::encode_on_cpu(binding, draft);
  require_live(binding.device, stream);
  return encode_kv_to_host(binding, draft, stream);
}

}  // namespace

KvFrame encode_kv_at(const Profile& profile, float step, std::span<const KvLayer> layers,
                     const KvTokens& tokens, Stream stream) {
  return encode_by(KvCoder::kRans, profile, step, layers, tokens, stream);
}

KvFrame encode_kv(const Profile& profile, const Codec& codec, std::span<const KvLayer> layers,
                  const KvTokens& tokens, Stream stream) {
  const DType dtype = layers.empty() ? DType::kBFloat16 : layers.front().keys.dtype;
  const ProfileContents& contents = Inside::of(profile).contents;
  if (codec.kind == Codec::Kind::kCalibrated) {
    return encode_kv_at(profile, calibrated::step_for(contents, codec.rate, dtype), layers, tokens,
                        stream);
  }
  if (codec.kind != Codec::Kind::kVideo) {
    throw Error("only calibrated and video use a profile, not " + codec.spec());
  }
  const int qp = settle_codec(codec, DType::kFloat16, {1, 1, 1}).qp;
  return encode_by(KvCoder::kVideo, profile, calibrated::step_for_qp(contents, qp, dtype), layers,
                   tokens, stream);
}

void decode_kv(const Profile& profile, const KvFrame& frame, std::span<const KvLayer> layers,
               Stream stream) {
  calibrated::Binding binding(profile, layers, true);
  binding.follow(Inside::of(frame).header);
  if (!binding.device.is_cuda()) return calibrated::decode_on_cpu(binding, Inside::of(frame));
  require_live(binding.device, stream);
  decode_kv_from_host(binding, Inside::of(frame), stream);
}

}  // namespace widelane
