// The matrix that both the encoder and the decoder multiply by.
#pragma once

#include <vector>

#include "format/profile.hpp"

namespace widelane::calibrated {

/// Returns float16 [features + kSketch + rank, values + features]: a row for each feature, for each
/// sum of the sketch, and for each of the first `rank` components. The sketch covers all of the
/// group's components, whatever the rank.
std::vector<u16> expand_basis(const ProfileGroup& group, u32 features, u32 rank);

}  // namespace widelane::calibrated
