// A profile's rANS encoding and decoding tables.
#pragma once

#include <span>

#include "codec/entropy/code.hpp"
#include "format/profile.hpp"

namespace widelane::calibrated {

/// Symbol s stands for the value s - kZeroSymbol. The last symbol is the escape, which is followed
/// by the value in 16 raw bits.
inline constexpr u32 kZeroSymbol = 31;
inline constexpr u32 kEscape = kProfileSymbols - 1;
inline constexpr u32 kEscapeFlag = 1 << 15;

struct alignas(16) Tables {
  /// Indexed by table and symbol. A symbol with a frequency of zero has the escape's code, in which
  /// kEscapeFlag is set.
  Code codes[kProfileTables * kProfileSymbols];
  /// Indexed by table and slot. An entry is frequency << 16 | the slot's rank in its symbol << 6 |
  /// symbol.
  u32 slots[kProfileTables << kProfilePrecision];

  explicit Tables(std::span<const std::int32_t> counts);
};

}  // namespace widelane::calibrated
