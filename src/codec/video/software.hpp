// HEVC on the CPU, through the module that wraps FFmpeg. For a tensor on a GPU, the pictures are
// copied to and from the host.
#pragma once

#include "codec/video/hevc.hpp"

namespace widelane::video {

/// Both throw Unavailable, saying what to install.
std::unique_ptr<Encoder> software_encoder(Device device);
std::unique_ptr<Decoder> software_decoder(Device device);

}  // namespace widelane::video
