// An entry of a rANS encoding table. A symbol owns a range of slots, whose size is its frequency.
// The reciprocal of that size lets a GPU divide by multiplying.
#pragma once

#include "core/portable.hpp"

namespace widelane {

struct alignas(8) Code {
  u32 packed;  ///< slots << 16 | first slot
  u32 reciprocal;

  static constexpr Code of(u32 first, u32 slots) { return {slots << 16 | first, ~0U / slots}; }
};

}  // namespace widelane
