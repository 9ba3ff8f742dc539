// From the bits asked for to a step, and from a step to what each group codes.
#pragma once

#include <vector>

#include "format/profile.hpp"
#include "widelane/tensor.hpp"

namespace widelane::calibrated {

/// Attention leans on a sequence's first tokens far more than on any others.
inline constexpr u32 kSinkTokens = 4;

/// It does not depend on the tokens, so every range of a cache is coded equally well. A frame of
/// 768 tokens that opens a sequence takes `bits` on the held-out text.
float step_for(const ProfileContents& profile, double bits, DType dtype);
/// The step at which a profile leaves about the damage that this QP does without one.
float step_for_qp(const ProfileContents& profile, int qp, DType dtype);
u32 rank_for(const ProfileGroup& group, float step);
/// The level of each of the first `rank` components. The format fixes this.
std::vector<u8> levels_for(const ProfileGroup& group, float step, u32 rank);

}  // namespace widelane::calibrated
