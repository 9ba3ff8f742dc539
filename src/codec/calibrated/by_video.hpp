// A section's coefficients through the `video` codec in place of rANS. The section is then one
// chunk, which is an ordinary video frame of float16 [tokens, rank].
#pragma once

#include <span>
#include <vector>

#include "codec/calibrated/section.hpp"

namespace widelane::calibrated {

// Both wait for `stream`, on the section's device, and overwrite its `rows`.

std::vector<std::byte> encode_by_video(const Section& section, Device device, Stream stream);
/// A chunk that fails leaves NaN.
Status decode_by_video(const Section& section, const KvFrame::State& frame, Device device,
                       Stream stream);

}  // namespace widelane::calibrated
