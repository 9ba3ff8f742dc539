#include "core/gpu_absent.hpp"
#include "link/block_copy.hpp"

namespace widelane {

void launch_block_copy(const BlockCopy&, Stream) { gpu::refuse(); }

}  // namespace widelane
