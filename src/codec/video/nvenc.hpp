// NVENC, which reads pictures straight from device memory.
#pragma once

#include "codec/video/hevc.hpp"

namespace widelane::video {

/// The engine is there, and may have a session to give later.
class NoSession : public Unavailable {
 public:
  using Unavailable::Unavailable;
};

// For the current device. Both open a session, or throw Unavailable, saying why.

/// The engines that encode 4:4:4 at 8 and 10 bits.
u32 count_nvenc_engines(Device device);
std::unique_ptr<Encoder> nvenc_encoder(Device device);

}  // namespace widelane::video
