#include "codec/chunk_coders.hpp"
#include "core/gpu_absent.hpp"

namespace widelane {

void run_on_gpu(std::span<Job>, Direction, Job*, Stream) { gpu::refuse(); }

void launch_raw_encode(const Jobs&, u32, Stream) { gpu::refuse(); }
void launch_raw_decode(const Jobs&, u32, Stream) { gpu::refuse(); }
void launch_fixed_encode(const Jobs&, u32, Stream) { gpu::refuse(); }
void launch_fixed_decode(const Jobs&, u32, Stream) { gpu::refuse(); }
void launch_floats_encode(const Jobs&, u32, Stream) { gpu::refuse(); }
void launch_floats_decode(const Jobs&, u32, Stream) { gpu::refuse(); }
void launch_float8_encode(const Jobs&, u32, Stream) { gpu::refuse(); }
void launch_float8_decode(const Jobs&, u32, Stream) { gpu::refuse(); }
void launch_planes_encode(const Jobs&, u32, Stream) { gpu::refuse(); }
void launch_planes_decode(const Jobs&, u32, Stream) { gpu::refuse(); }
void launch_panels_encode(const Jobs&, u32, Stream) { gpu::refuse(); }
void launch_panels_decode(const Jobs&, u32, Stream) { gpu::refuse(); }
void launch_fixed_sum(const FrameSum&, Stream) { gpu::refuse(); }
void launch_floats_sum(const FrameSum&, Stream) { gpu::refuse(); }

}  // namespace widelane
