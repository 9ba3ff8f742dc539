// A self-test that a hardware encoder must pass before it codes any tensor.
#pragma once

#include "codec/video/hevc.hpp"

namespace widelane::video {

/// Encodes and decodes pictures of both bit depths, including a change of size. Throws Unavailable
/// unless they come back nearly unchanged.
void test_encoder(Encoder& encoder);

}  // namespace widelane::video
