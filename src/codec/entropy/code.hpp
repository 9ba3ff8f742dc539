// A symbol as an encoder looks it up: its slots, and what a GPU needs to divide by their number.
#pragma once

#include "core/portable.hpp"

namespace widelane {

struct alignas(8) Code {
  u32 packed;  ///< slots << 16 | first slot
  u32 reciprocal;

  static constexpr Code of(u32 first, u32 slots) { return {slots << 16 | first, ~0U / slots}; }
};

}  // namespace widelane
