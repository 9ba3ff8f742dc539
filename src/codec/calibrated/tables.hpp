// A profile's rANS tables, as the coder looks them up.
#pragma once

#include <span>

#include "codec/entropy/code.hpp"
#include "format/profile.hpp"

namespace widelane::calibrated {

/// Symbol s stands for s - kZeroSymbol, but for the last, after which 16 plain bits give the value.
inline constexpr u32 kZeroSymbol = 31;
inline constexpr u32 kEscape = kProfileSymbols - 1;
inline constexpr u32 kEscapeFlag = 1 << 15;

struct alignas(16) Tables {
  /// By table and symbol. One with no slots has the escape's code, which carries the flag.
  Code codes[kProfileTables * kProfileSymbols];
  /// By table and slot: its symbol's slots << 16 | its rank among them << 6 | the symbol.
  u32 slots[kProfileTables << kProfilePrecision];

  explicit Tables(std::span<const std::int32_t> counts);
};

}  // namespace widelane::calibrated
