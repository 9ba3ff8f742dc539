#include "codec/calibrated/audit.hpp"

#include <cmath>
#include <numeric>

namespace widelane::calibrated {
namespace {

/// The squared error that rounding leaves in a coefficient, in squares of its step.
constexpr double kRoundingError = 1.0 / 12;
/// A token is an outlier if it loses this much for each value, in squares of a step, on top of so
/// many times what the calibration's tokens lose.
constexpr float kMostTokenLoss = 0.25F;
constexpr float kMostTimesUsual = 3;
/// A group whose error is this many times the calibration's codes all its components.
constexpr double kMostGroupLoss = 1.35;
/// In text with this many times the calibration's energy, the profile cannot tell what matters
/// either. The step is then halved.
constexpr double kMostMeanEnergy = 2.5;
/// Fewer outliers than this are all stored exactly.
constexpr std::size_t kLeastFixedTokens = 16;

/// Widens a limit on a mean, which is noisy if it is over few tokens.
double allowing_for_noise(double limit, double tokens) {
  return limit * (1 + 1 / std::sqrt(tokens));
}

}  // namespace

Audit::Audit(const Binding& binding)
    : binding_(&binding), groups_(binding.groups.size()), losses_(binding.tokens) {
  for (const BoundGroup& group : binding.groups) {
    const Section& whole = group.whole;
    const auto dropped = binding.profile->contents.groups[group.index].spreads.subspan(whole.rank);
    const float usual =
        std::transform_reduce(dropped.begin(), dropped.end(), dropped.begin(), 0.0F) / whole.step /
        whole.step;
    usual_dropped_.push_back(usual);
    most_loss_ += kMostTokenLoss * static_cast<float>(whole.values()) + kMostTimesUsual * usual;
  }
}

void Audit::add(u32 group, const Section& section) {
  GroupSums sums = groups_[group];
  for (u32 token = 0; token < section.tokens; ++token) {
    const TokenReport report = section.reports[token];
    float& loss = losses_[section.first_token + token];
    if (!std::isfinite(report.energy) || !std::isfinite(report.dropped)) {
      loss = INFINITY;
      continue;
    }
    loss += report.weight * report.dropped;
    sums.tokens += 1;
    sums.energy += report.energy;
    // An outlier's cost does not grow with its loss, so one alone must not raise the rank.
    sums.dropped += lesser(report.dropped, most_loss_);
  }
  groups_[group] = sums;
}

bool Audit::revise(Binding& binding, Draft& draft) const {
  GroupSums all;
  for (const GroupSums& sums : groups_) {
    all.tokens += sums.tokens;
    all.energy += sums.energy;
  }
  if (all.tokens == 0) return false;
  const double energy = all.energy / all.tokens;
  const bool is_foreign = energy > allowing_for_noise(kMostMeanEnergy, binding.tokens);

  bool is_revised = is_foreign;
  std::vector<u32> ranks;
  for (std::size_t i = 0; i < groups_.size(); ++i) {
    const GroupSums& sums = groups_[i];
    const Section& whole = binding.groups[i].whole;
    const double rounding = whole.rank * kRoundingError;
    const bool lost_much = sums.tokens > 0 && rounding + sums.dropped / sums.tokens >
                                                  allowing_for_noise(kMostGroupLoss, sums.tokens) *
                                                      (rounding + usual_dropped_[i]);
    ranks.push_back(is_foreign || lost_much ? whole.components : whole.rank);
    is_revised |= lost_much;
  }
  if (!is_revised) return false;
  draft.revise(binding, is_foreign ? draft.header.step / 2 : draft.header.step, ranks);
  return true;
}

Outliers Audit::outliers(const Draft& draft, std::span<const u8> non_finite) const {
  std::vector<u32> all, exact, fixed;
  for (u32 token = 0; token < losses_.size(); ++token) {
    if (std::isfinite(losses_[token]) && losses_[token] <= most_loss_) continue;
    all.push_back(token);
    (draft.priorities[token] == 0 || non_finite[token] != 0 ? exact : fixed).push_back(token);
  }
  if (fixed.size() < kLeastFixedTokens) return {*binding_, std::move(all), {}};
  return {*binding_, std::move(exact), std::move(fixed)};
}

}  // namespace widelane::calibrated
