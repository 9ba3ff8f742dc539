#include "link/kv.hpp"

#include "codec/calibrated/on_cpu.hpp"
#include "codec/calibrated/rate.hpp"
#include "core/inside.hpp"

namespace widelane {
namespace {

Operands shared(Operand stack) {
  auto operands = std::make_shared<std::vector<Operand>>();
  operands->push_back(std::move(stack));
  return operands;
}

StatePtr blocking_transfer(std::span<const KvLayer> layers, Direction direction) {
  const Device device = layers.empty() ? Device::cpu() : layers.front().keys.device;
  const bool encodes = direction == Direction::kEncode;
  return std::make_shared<Transfer::State>(
      Mode::kBlocking, encodes ? device : Device::cpu(), encodes ? Device::cpu() : device,
      [&] { return encodes ? "encode calibrated KV" : "decode calibrated KV"; });
}

void add_at(Transfer::State& transfer, const Profile& profile, calibrated::Quantisation how,
            std::span<const KvLayer> layers, const KvTokens& tokens, Stream stream, Operand stack) {
  BoundProfile bound{profile, {profile, layers, false}};
  const calibrated::Draft draft(bound.binding, how.step, how.coder, tokens);
  const std::size_t position = transfer.frames.size();
  transfer.frames.emplace_back();
  const auto deliver = [&transfer, position](KvFrame frame) {
    transfer.frames[position] = std::move(frame);
  };
  if (!transfer.source.is_cuda()) return deliver(calibrated::encode_on_cpu(bound.binding, draft));
  require_live(transfer.source, stream);
  add_pipeline(transfer, {{transfer.source, stream}, {}, Route::kToHost, transfer.mode},
               {shared(std::move(stack)), {}}, 0, 0,
               [&](u64) { return kv_encoding_stages(bound, draft, stream, deliver); });
}

}  // namespace

void add_kv_encoding(Transfer::State& transfer, const Profile& profile, const Codec& codec,
                     std::span<const KvLayer> layers, const KvTokens& tokens, Stream stream,
                     Operand stack) {
  const DType dtype = layers.empty() ? DType::kBFloat16 : layers.front().keys.dtype;
  add_at(transfer, profile,
         calibrated::quantisation_for(Inside::of(profile).contents, codec, dtype), layers, tokens,
         stream, std::move(stack));
}

void add_kv_decoding(Transfer::State& transfer, const Profile& profile, const KvFrame& frame,
                     std::span<const KvLayer> layers, Stream stream, Operand stack) {
  BoundProfile bound{profile, {profile, layers, true}};
  bound.binding.follow(Inside::of(frame).header);
  if (!transfer.target.is_cuda()) {
    return keep_damage(transfer, [&] {
      calibrated::decode_on_cpu(bound.binding, Inside::of(frame));
      if (stack.write_back) stack.write_back({}, nullptr);
    });
  }
  require_live(transfer.target, stream);
  const Operands operands = shared(std::move(stack));
  add_pipeline(transfer, {{}, {transfer.target, stream}, Route::kFromHost, transfer.mode},
               {Operands{}, operands}, 0, 0,
               [&](u64) { return kv_decoding_stages(bound, frame, stream, operands); });
}

KvFrame encode_kv_at(const Profile& profile, float step, std::span<const KvLayer> layers,
                     const KvTokens& tokens, Stream stream) {
  const StatePtr transfer = blocking_transfer(layers, Direction::kEncode);
  add_at(*transfer, profile, {.step = step}, layers, tokens, stream, {});
  return std::get<KvFrame>(publish(transfer).result().front());
}

KvFrame encode_kv(const Profile& profile, const Codec& codec, std::span<const KvLayer> layers,
                  const KvTokens& tokens, Stream stream) {
  const StatePtr transfer = blocking_transfer(layers, Direction::kEncode);
  add_kv_encoding(*transfer, profile, codec, layers, tokens, stream);
  return std::get<KvFrame>(publish(transfer).result().front());
}

void decode_kv(const Profile& profile, const KvFrame& frame, std::span<const KvLayer> layers,
               Stream stream) {
  const StatePtr transfer = blocking_transfer(layers, Direction::kDecode);
  add_kv_decoding(*transfer, profile, frame, layers, stream);
  publish(transfer);
}

}  // namespace widelane
