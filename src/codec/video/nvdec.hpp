// NVDEC, through the driver's library, which is loaded on first use.
#pragma once

#include "codec/video/hevc.hpp"

namespace widelane::video {

// For the current device. Both throw Unavailable, saying why.

/// The engines that decode 4:4:4.
u32 count_nvdec_engines();
std::unique_ptr<Decoder> nvdec_decoder(Device device);

}  // namespace widelane::video
