#include "codec/calibrated/rate.hpp"

#include <algorithm>
#include <cmath>
#include <string>

#include "codec/calibrated/section.hpp"
#include "widelane/calibrated.hpp"

#include "format/header.hpp"

namespace widelane::calibrated {
namespace {

/// The tokens that open a sequence and so get the most attention. The first is stored exactly, and
/// the others are coded this many times finer.
constexpr u32 kSinkTokens = 4;
constexpr float kSinkPriority = 4;

u64 values_a_token(const ProfileContents& profile) {
  u64 values = 0;
  for (const ProfileGroup& group : profile.groups) values += group.values();
  return values;
}

}  // namespace

float step_for(const ProfileContents& profile, double bits, DType dtype) {
  if (std::isnan(bits) || bits < kLeastCalibratedBits || bits > kMostCalibratedBits) {
    throw Error("calibrated takes 0.1 to 8 bits, not " + std::to_string(bits));
  }
  constexpr double kReferenceTokens = 768;
  const double finer = (kSinkTokens - 1) * std::log2(kSinkPriority);
  const double sinks = (8 * static_cast<double>(size_of(dtype)) + finer) / kReferenceTokens;
  const double rate = std::max(bits - sinks, bits / 2);
  const std::size_t above = std::ranges::upper_bound(profile.rates, rate) - profile.rates.begin();
  if (above == 0) return profile.steps.front();
  if (above == profile.rates.size()) return profile.steps.back();
  const double fraction =
      (rate - profile.rates[above - 1]) / (profile.rates[above] - profile.rates[above - 1]);
  const double coarser = profile.steps[above - 1];
  return static_cast<float>(coarser * std::pow(profile.steps[above] / coarser, fraction));
}

float step_for_qp(const ProfileContents& profile, int qp, DType dtype) {
  // From version 2 the rates count on a finer step for some tokens, which video cannot give them.
  const double bits = profile.version == 1 ? 1.5 : 2;
  constexpr int kQpForThoseBits = 4;
  return step_for(profile, bits, dtype) * std::exp2(static_cast<float>(qp - kQpForThoseBits) / 6);
}

Quantisation quantisation_for(const ProfileContents& profile, const Codec& codec, DType dtype) {
  if (!codec.uses_profile())
    throw Error("only calibrated and video use a profile, not " + codec.spec());
  if (codec.needs_context()) return {step_for(profile, codec.rate, dtype)};
  const int qp = settle_codec(codec, DType::kFloat16, {1, 1, 1}).qp;
  return {step_for_qp(profile, qp, dtype), KvCoder::kVideo};
}

u32 rank_for(const ProfileContents& profile, const ProfileGroup& group, float step) {
  const auto above = [&](float steps) -> u32 {
    const float least = steps * step * group.gain;
    return std::ranges::partition_point(group.spreads, [&](float s) { return s > least; }) -
           group.spreads.begin();
  };
  u32 kept = 0;
  if (profile.version == 1) {
    kept = greater(lesser(above(0.6F), group.values() / 3), above(1.3F));
  } else {
    // A weak component is zero for most tokens, and then costs next to no bits, but it bounds the
    // error of the few that are unusual or important. What it does cost is time, in the matrix
    // products. So past a budget of multiplications for each token, it must be stronger.
    constexpr float kLeastSpread = 0.125F;
    constexpr float kLeastCostlySpread = 0.35F;
    constexpr u64 kMultiplications = 100'000'000;
    constexpr u64 kAlwaysCheap = 7 * 256 - kSketch;  // It fills the products' tiles.
    const u64 cheap = greater(kMultiplications / values_a_token(profile), kAlwaysCheap);
    kept = greater<u32>(lesser<u64>(above(kLeastSpread), cheap), above(kLeastCostlySpread));
  }
  return greater(1U, ceil_div(kept, kComponentBlock)) * kComponentBlock;
}

u32 chunk_tokens_for(const ProfileContents& profile, const ProfileGroup& group,
                     const KvHeader& header, u32 rank) {
  if (header.coder == KvCoder::kVideo) return kVideoChunkTokens;
  // A chunk's states and index entry cost about 140 bytes, which favours long chunks. But one warp
  // codes a chunk serially, so long ones leave a GPU idle.
  constexpr float kUsualBytes = 2304;
  const auto finer = std::ranges::lower_bound(profile.steps, header.step, std::greater());
  const float rate =
      profile.rates[lesser(finer - profile.steps.begin(), std::ssize(profile.rates) - 1)];
  const u32 most = kMaxChunkCoefficients / rank;
  const auto wanted = static_cast<u32>(lesser(
      8 * kUsualBytes / (rate * static_cast<float>(group.values())), static_cast<float>(most)));
  // The coders take four tokens at a time.
  return lesser(greater((wanted + 2) / 4, 1U) * 4, most < 4 ? most : most / 4 * 4);
}

std::vector<float> priorities_for(const ProfileContents& profile, const KvHeader& header,
                                  bool opens_sequence) {
  const bool by_video = header.coder == KvCoder::kVideo;
  std::vector<float> priorities(header.tokens(), 1);
  for (u32 token = 0; token < header.tokens(); ++token) {
    // Whatever follows a cache attends most to its end. An error there counts about this many times
    // more, and steps in inverse proportion to the root of that give the least damage.
    const auto behind = static_cast<float>(header.tokens() - token);
    if (profile.version > 1) priorities[token] = std::sqrt(1 + 40 / (behind + 2));
    const u32 place = lesser(header.positions[token], opens_sequence ? token : kSinkTokens);
    // Video has one step for all tokens.
    if (place < kSinkTokens) priorities[token] = place == 0 || by_video ? 0 : kSinkPriority;
  }
  return priorities;
}

std::vector<u8> levels_for(const ProfileGroup& group, const KvHeader& header, u32 rank) {
  constexpr u32 kLevelZero = 123 * 2;  // The top bits of the float (1/4)^2.
  constexpr u32 kLowest = kLevelZero - kLevelMargin;
  const u32 least = header.version == 1 ? kLevelZero : kLowest;
  std::vector<u8> levels(rank);
  std::ranges::transform(
      group.spreads.first(rank), levels.begin(),
      [least, own = header.step * group.gain](float spread) {
        const float ratio = lesser(kFinestStep, spread / own);
        return static_cast<u8>(greater(bits_as<u32>(ratio * ratio) >> 22, least) - kLowest);
      });
  return levels;
}

}  // namespace widelane::calibrated
