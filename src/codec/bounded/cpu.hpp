// The coders of a tile of panels at one CpuLevel, as CpuKernels lists them.
#pragma once

#include "codec/job.hpp"

namespace widelane::WL_LEVEL {

u32 encode_panels(const Job& job, u32 i, std::byte* chunk);
bool decode_panels(const Job& job, u32 i, const Chunk& chunk);

}  // namespace widelane::WL_LEVEL
