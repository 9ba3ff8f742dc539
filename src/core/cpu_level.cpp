#include "core/cpu_level.hpp"

#include <algorithm>
#include <atomic>

namespace widelane {
namespace {

CpuLevel detect() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi2")) {
    return CpuLevel::kBaseline;
  }
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                 __builtin_cpu_supports("avx512vl")
             ? CpuLevel::kAvx512
             : CpuLevel::kAvx2;
#else
  return CpuLevel::kBaseline;
#endif
}

std::atomic<CpuLevel> limit{CpuLevel::kAvx512};

}  // namespace

CpuLevel cpu_level() {
  static const CpuLevel best = detect();
  return std::min(best, limit.load(std::memory_order_relaxed));
}

void limit_cpu_level(CpuLevel level) { limit = level; }

}  // namespace widelane
