// NVENC, which reads pictures straight from device memory.
#pragma once

#include "codec/video/hevc.hpp"

namespace widelane::video {

/// Thrown when the engine exists but has no free session. A later attempt may succeed.
class NoSession : public Unavailable {
 public:
  using Unavailable::Unavailable;
};

// Both functions open a session on the current device, and throw Unavailable with the reason if
// they fail.

/// The number of engines that can encode 4:4:4 at 8 and 10 bits.
u32 count_nvenc_engines(Device device);
std::unique_ptr<Encoder> nvenc_encoder(Device device);

}  // namespace widelane::video
