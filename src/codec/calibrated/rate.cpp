#include "codec/calibrated/rate.hpp"

#include <algorithm>
#include <cmath>
#include <string>

#include "codec/calibrated/section.hpp"
#include "widelane/calibrated.hpp"

#include "format/header.hpp"

namespace widelane::calibrated {

float step_for(const ProfileContents& profile, double bits, DType dtype) {
  if (std::isnan(bits) || bits < kLeastCalibratedBits || bits > kMostCalibratedBits) {
    throw Error("calibrated takes 0.1 to 8 bits, not " + std::to_string(bits));
  }
  constexpr double kReferenceTokens = 768;
  const double sinks = 8.0 * kSinkTokens * static_cast<double>(size_of(dtype)) / kReferenceTokens;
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
  constexpr double kBits = 1.5;
  constexpr int kQpForThoseBits = 4;
  return step_for(profile, kBits, dtype) * std::exp2(static_cast<float>(qp - kQpForThoseBits) / 6);
}

Quantisation quantisation_for(const ProfileContents& profile, const Codec& codec, DType dtype) {
  if (!codec.uses_profile())
    throw Error("only calibrated and video use a profile, not " + codec.spec());
  if (codec.needs_context()) return {step_for(profile, codec.rate, dtype)};
  const int qp = settle_codec(codec, DType::kFloat16, {1, 1, 1}).qp;
  return {step_for_qp(profile, qp, dtype), KvCoder::kVideo};
}

u32 rank_for(const ProfileGroup& group, float step) {
  const auto above = [&](float steps) -> u32 {
    const float least = steps * step * group.gain;
    return std::ranges::partition_point(group.spreads, [&](float s) { return s > least; }) -
           group.spreads.begin();
  };
  // A component whose spread is below kLeastSpread steps reduces the damage no more than its bits
  // would elsewhere, so it is dropped. The time of the matrix products grows with the rank, so
  // beyond a third of the values a component must reach kLeastCostlySpread.
  constexpr float kLeastSpread = 0.6F;
  constexpr float kLeastCostlySpread = 1.3F;
  const u32 kept =
      greater(lesser(above(kLeastSpread), group.values() / 3), above(kLeastCostlySpread));
  return greater(1U, ceil_div(kept, kComponentBlock)) * kComponentBlock;
}

std::vector<u8> levels_for(const ProfileGroup& group, float step, u32 rank) {
  constexpr u32 kLevelZero = 123 * 2;  // The top bits of the float (1/16)^2.
  std::vector<u8> levels(rank);
  std::ranges::transform(
      group.spreads.first(rank), levels.begin(), [own = step * group.gain](float spread) {
        const float ratio = lesser(kFinestStep, spread / own);
        return static_cast<u8>(greater(bits_as<u32>(ratio * ratio) >> 22, kLevelZero) - kLevelZero);
      });
  return levels;
}

}  // namespace widelane::calibrated
