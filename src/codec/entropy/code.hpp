// A symbol as an encoder looks it up: its slots, and what a GPU needs to divide by their number.
#pragma once

#include "core/portable.hpp"

namespace widelane {

struct alignas(8) Code {
  u32 packed;      ///< slots << 16 | first slot << 5 | shift
  u32 reciprocal;  ///< x / slots == (2 x * reciprocal) >> (32 + shift), for x < 2^31.

  static constexpr Code of(u32 first, u32 slots) {
    u32 shift = 0;
    while ((1U << shift) < slots) ++shift;
    return {slots << 16 | first << 5 | shift,
            static_cast<u32>(((u64{1} << (31 + shift)) + slots - 1) / slots)};
  }

  /// For divide_any(), which takes all 32 bits of a state. `packed` is slots << 16 | first slot.
  static constexpr Code for_any_state(u32 first, u32 slots) {
    return {slots << 16 | first, ~0U / slots};
  }
};

}  // namespace widelane
