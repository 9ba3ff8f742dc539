// Rate control: from the requested bits to a quantisation step, and from that step to the
// components that each group codes.
#pragma once

#include <vector>

#include "format/kv_frame.hpp"
#include "format/profile.hpp"
#include "widelane/codec.hpp"

namespace widelane::calibrated {

/// A sequence's first tokens are attention sinks, which get far more weight than any others. They
/// are stored exactly.
inline constexpr u32 kSinkTokens = 4;

/// The step at which a frame of the first 768 tokens of a sequence takes `bits` a value on the
/// profile's held-out text. It does not depend on the tokens, so every range of a cache is coded
/// equally well.
float step_for(const ProfileContents& profile, double bits, DType dtype);
/// The step at which coding with a profile does about as much damage as this QP does without one.
float step_for_qp(const ProfileContents& profile, int qp, DType dtype);

struct Quantisation {
  float step;
  KvCoder coder = KvCoder::kRans;
};
/// What a codec means under a profile. Throws unless it uses one.
Quantisation quantisation_for(const ProfileContents& profile, const Codec& codec, DType dtype);

u32 rank_for(const ProfileGroup& group, float step);
/// The level of each of the first `rank` components. The format fixes this.
std::vector<u8> levels_for(const ProfileGroup& group, float step, u32 rank);

}  // namespace widelane::calibrated
