// A profile's rANS tables, as the coder looks them up.
#pragma once

#include <span>

#include "format/profile.hpp"

namespace widelane::calibrated {

/// Symbol s stands for s - kZeroSymbol, but for the last, after which 16 plain bits give the value.
inline constexpr u32 kZeroSymbol = 31;
inline constexpr u32 kEscape = kProfileSymbols - 1;

struct alignas(16) Tables {
  /// By table and symbol: slots << 16 | first slot << 1, or the escape's with 1 added.
  u32 codes[kProfileTables * kProfileSymbols];
  /// By table and slot: its symbol's slots << 16 | its rank among them << 6 | the symbol.
  u32 slots[kProfileTables << kProfilePrecision];

  explicit Tables(std::span<const std::int32_t> counts);
};

}  // namespace widelane::calibrated
