// The encoding and decoding tables of the float coder's prefix codes.
//
// A head minus its column's window is called a distance. A symbol covers a run of cells of
// distances. It is written as its prefix code, followed by the distance's offset within the run.
// Read as one number, those bits differ from the distance by a constant for each symbol, so
// encoding and decoding are each one look-up and one addition.
#pragma once

#include <type_traits>

#include "codec/lossless/float_format.hpp"
#include "codec/lossless/symbols.hpp"

namespace widelane::lossless {

/// The table for a bitstream that coding would enlarge. Its only symbol covers every distance and
/// has an empty code, so the heads are stored raw.
inline constexpr u32 kRawTable = 16;
inline constexpr u32 kTables = kRawTable + 1;
/// The cells for each sign. The last one stands for every distance outside the window.
inline constexpr u32 kCells = 32;

/// Indexed by table, cell and sign. An entry is (bits - distance) << 8, plus the bit count.
struct alignas(16) EncodingTables {
  u32 entries[kTables * kCells * 2];
};

/// Indexed by table and the next kCodeBits of the bitstream. An entry is (distance - bits) <<
/// kShift, plus the bit count.
template <Number kNumber>
struct alignas(256) DecodingTables {
  static constexpr u32 kShift = FloatFormat<kNumber>::kDouble ? 3 : 0;
  using Entry = std::conditional_t<kShift == 0, u16, u32>;

  Entry entries[(kTables << kCodeBits) + 1];  // One extra, as a gather reads four bytes.
};

struct Symbol {
  u32 first;  ///< The first distance that it covers.
  u32 place_bits;
  u32 code;
  u32 code_bits;

  [[nodiscard]] constexpr u32 count() const { return code_bits + place_bits; }
  [[nodiscard]] constexpr u32 surplus() const { return (code << place_bits) - first; }
};

/// Calls `use` on the escape, which spans every distance, and then on the other symbols.
template <Number kNumber, class Use>
constexpr void each_symbol(u32 table, Use use) {
  constexpr u32 kFineBits = FloatFormat<kNumber>::kFineBits;
  if (table == kRawTable) return use(Symbol{0, 16, 0, 0});
  use(Symbol{0, 16, (1U << kCodeBits) - 1, kCodeBits});
  for (u32 bits = 1, code = 0; bits <= kCodeBits; ++bits, code *= 2) {
    for (u32 cell = 0; cell < 2 * kCells; ++cell) {
      const u32 entry = kSymbols[table][cell];
      if (entry % 10 != bits) continue;
      use(Symbol{cell / kCells << 15 | cell % kCells << kFineBits, entry / 10 + kFineBits, code++,
                 bits});
    }
  }
}

template <Number kNumber>
constexpr EncodingTables make_encoding_tables() {
  EncodingTables tables{};
  for (u32 table = 0; table < kTables; ++table) {
    each_symbol<kNumber>(table, [&](const Symbol& symbol) {
      for (u32 at = 0; at < 2 * kCells; ++at) {
        const u32 distance = at % 2 << 15 | at / 2 << FloatFormat<kNumber>::kFineBits;
        if ((distance - symbol.first) >> symbol.place_bits == 0)
          tables.entries[table * 2 * kCells + at] = symbol.surplus() << 8 | symbol.count();
      }
    });
  }
  return tables;
}

template <Number kNumber>
constexpr DecodingTables<kNumber> make_decoding_tables() {
  using Tables = DecodingTables<kNumber>;
  Tables tables{};
  for (u32 table = 0; table < kTables; ++table) {
    each_symbol<kNumber>(table, [&](const Symbol& symbol) {
      const u32 spare = kCodeBits - symbol.code_bits;
      for (u32 rest = 0; rest >> spare == 0; ++rest) {
        tables.entries[table << kCodeBits | symbol.code << spare | rest] =
            static_cast<typename Tables::Entry>(-symbol.surplus() << Tables::kShift |
                                                (symbol.count() + kAheadBits));
      }
    });
  }
  return tables;
}

}  // namespace widelane::lossless
