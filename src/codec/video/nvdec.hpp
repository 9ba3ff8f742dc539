// NVDEC, through the driver's library, which is loaded on first use.
#pragma once

#include "codec/video/hevc.hpp"

namespace widelane::video {

// Both functions use the current device, and throw Unavailable with the reason if they fail.

/// The number of engines that can decode 4:4:4.
u32 count_nvdec_engines();
std::unique_ptr<Decoder> nvdec_decoder(Device device);

}  // namespace widelane::video
