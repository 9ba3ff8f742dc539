// The test that an encoder passes before any tensor is trusted to it.
#pragma once

#include "codec/video/hevc.hpp"

namespace widelane::video {

/// Sends pictures of both depths, and a change of size, through it and a decoder. Throws
/// Unavailable unless they come back.
void test_encoder(Encoder& encoder);

}  // namespace widelane::video
