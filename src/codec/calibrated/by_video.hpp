// Codes a section's coefficients with the `video` codec instead of rANS. The section is then one
// chunk, which is an ordinary video frame of float16 [tokens, rank].
#pragma once

#include <span>
#include <vector>

#include "codec/calibrated/section.hpp"

namespace widelane::calibrated {

// Both functions wait for `stream`, on the section's device, and overwrite the section's `rows`.

std::vector<std::byte> encode_by_video(const Section& section, Device device, Stream stream);
/// If the chunk is damaged, the coefficients become NaN.
Status decode_by_video(const Section& section, const KvFrame::State& frame, Device device,
                       Stream stream);

}  // namespace widelane::calibrated
