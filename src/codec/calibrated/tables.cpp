#include "codec/calibrated/tables.hpp"

namespace widelane::calibrated {

Tables::Tables(std::span<const std::int32_t> counts) : codes{}, slots{} {
  for (u32 table = 0; table < kProfileTables; ++table) {
    const auto own = counts.subspan(table * kProfileSymbols, kProfileSymbols);
    const u32 escapes = own[kEscape];
    Code escape = Code::of((1U << kProfilePrecision) - escapes, escapes);
    escape.packed |= kEscapeFlag;
    u32 first = 0;
    for (u32 symbol = 0; symbol < kProfileSymbols; ++symbol) {
      const u32 count = own[symbol];
      codes[table * kProfileSymbols + symbol] =
          count == 0 || symbol == kEscape ? escape : Code::of(first, count);
      for (u32 rank = 0; rank < count; ++rank) {
        slots[(table << kProfilePrecision) + first++] = count << 16 | rank << 6 | symbol;
      }
    }
  }
}

}  // namespace widelane::calibrated
