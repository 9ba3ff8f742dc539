// The coders of a tile of panels at one CpuLevel, as CpuKernels lists them.
#pragma once

#include "codec/job.hpp"

namespace widelane::WL_LEVEL {

u32 encode_panels(const Layout& layout, u32 tile, const std::byte* tensor, std::byte* chunk);
bool decode_panels(const Layout& layout, u32 tile, const Chunk& chunk, std::byte* tensor);

}  // namespace widelane::WL_LEVEL
