// Which vector instructions the CPU kernels use. Every level reads and writes the same bytes.
#pragma once

#include <cstdint>

namespace widelane {

enum class CpuLevel : std::uint8_t { kBaseline, kAvx2, kAvx512 };

/// The best level that this machine supports, capped by limit_cpu_level().
CpuLevel cpu_level();
/// Lets tests and benchmarks run the lower levels.
void limit_cpu_level(CpuLevel level);

}  // namespace widelane
