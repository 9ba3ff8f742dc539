// Rate control: from the requested bits to a quantisation step, and from that step to the
// components that each group codes. A profile's table of rates holds only for the choices with
// which it was measured, so some of those here depend on its version.
#pragma once

#include <vector>

#include "format/kv_frame.hpp"
#include "format/profile.hpp"
#include "widelane/codec.hpp"

namespace widelane::calibrated {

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

/// The components that a group codes, unless an Audit finds that the others matter.
u32 rank_for(const ProfileContents& profile, const ProfileGroup& group, float step);
/// How many tokens to put in each of a group's chunks, given the header's step and coder.
u32 chunk_tokens_for(const ProfileContents& profile, const ProfileGroup& group,
                     const KvHeader& header, u32 rank);
/// Section::priorities for the header's tokens.
std::vector<float> priorities_for(const ProfileContents& profile, const KvHeader& header,
                                  bool opens_sequence);

/// The level of each of the first `rank` components, plus kLevelMargin. The format fixes this.
std::vector<u8> levels_for(const ProfileGroup& group, const KvHeader& header, u32 rank);
/// Section::level_shift for this profile's tables.
inline std::int8_t level_shift_of(const ProfileContents& profile) {
  return profile.version == 1 ? 0 : 2;
}

}  // namespace widelane::calibrated
