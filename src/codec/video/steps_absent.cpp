#include "codec/video/steps.hpp"
#include "core/gpu_absent.hpp"

namespace widelane::video {

void queue_step(const Step&, u32, Stream) { gpu::refuse(); }

}  // namespace widelane::video
