#include "core/gpu_absent.hpp"
#include "link/block_copy.hpp"
#include "link/bridge.hpp"

namespace widelane {

void launch_block_copy(const BlockCopy&, Stream) { gpu::refuse(); }
Bridge::Bridge() { gpu::refuse(); }
void Bridge::launch(Stream) const { gpu::refuse(); }

}  // namespace widelane
