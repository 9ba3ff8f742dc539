// Finds and loads the module that wraps FFmpeg.
#pragma once

#include "codec/video/ffmpeg/module.hpp"
#include "codec/video/hevc.hpp"

namespace widelane::video {

using FfmpegHandle = std::unique_ptr<ffmpeg::Coder, void (*)(ffmpeg::Coder*)>;

/// Throws Unavailable, saying what to install.
const ffmpeg::Calls& calls();
ffmpeg::Picture picture_of(const Planes& planes);

}  // namespace widelane::video
