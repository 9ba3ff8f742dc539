// The vector type of the code that is compiled once for each CpuLevel.
#pragma once

#include "core/portable.hpp"

namespace widelane::WL_LEVEL {

/// The 32-bit lanes in this level's widest vector.
#if defined(__AVX512F__)
inline constexpr u32 kWidth = 16;
#elif defined(__AVX2__)
inline constexpr u32 kWidth = 8;
#else
inline constexpr u32 kWidth = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kWidth)));

}  // namespace widelane::WL_LEVEL
