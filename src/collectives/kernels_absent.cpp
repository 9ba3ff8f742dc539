#include "collectives/kernels.hpp"
#include "core/gpu_absent.hpp"

namespace widelane::collectives {

void launch_combination(const Combination&, Stream) { gpu::refuse(); }
void launch_excess(const Excess&, const Writes&, Stream) { gpu::refuse(); }
void launch_writes(const Writes&, Stream) { gpu::refuse(); }
void launch_verdict(const Verdict&, const Writes&, Stream) { gpu::refuse(); }
void launch_direct(const DirectCall&, Stream) { gpu::refuse(); }

}  // namespace widelane::collectives
