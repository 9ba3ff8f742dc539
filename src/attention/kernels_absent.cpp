#include "attention/launch.hpp"
#include "core/gpu_absent.hpp"

namespace widelane::attention {

void launch_attention(const Pass&, u32, Stream) { gpu::refuse(); }
void launch_merge(const Pass&, Stream) { gpu::refuse(); }
void launch_filling(const Filling&, Stream) { gpu::refuse(); }

}  // namespace widelane::attention
