// The panel coder's entries of CpuKernels, for one CpuLevel.
#pragma once

#include "codec/job.hpp"

namespace widelane::WL_LEVEL {

u32 encode_panels(const Job& job, u32 i, std::byte* chunk);
bool decode_panels(const Job& job, u32 i, const Chunk& chunk);

}  // namespace widelane::WL_LEVEL
