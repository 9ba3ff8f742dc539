// The rANS encoding and decoding tables of the residual coder.
#pragma once

#include "codec/bounded/frequencies.hpp"
#include "codec/entropy/code.hpp"

namespace widelane::bounded {

inline constexpr u32 kTables = 11;
inline constexpr u32 kSymbols = 64;
/// The escape symbol, which stands in for every symbol whose frequency is zero.
inline constexpr u32 kEscape = kSymbols - 1;
inline constexpr u32 kPrecision = 10;
inline constexpr u32 kSlots = 1U << kPrecision;

/// A Code here is slots << 16 | escape << 15 | first slot, and (2^32 - 1) / slots.
struct alignas(16) EncodingTables {
  Code codes[kTables * kSymbols];
};
inline constexpr u32 kCodeEscapes = 1U << 15;

/// A slot's entry is rank << 22 | slots << 8 | symbol.
struct alignas(16) DecodingTables {
  u32 slots[kTables * kSlots];
};

constexpr EncodingTables make_encoding_tables() {
  EncodingTables tables{};
  for (u32 table = 0; table < kTables; ++table) {
    Code* codes = tables.codes + table * kSymbols;
    for (u32 symbol = kSymbols, first = kSlots; symbol-- > 0;) {
      const u32 slots = kFrequencies[table][symbol];
      first -= slots;
      const u32 mark = symbol == kEscape ? kCodeEscapes : 0;
      codes[symbol] = slots > 0 ? Code{slots << 16 | mark | first, ~0U / slots} : codes[kEscape];
    }
  }
  return tables;
}

constexpr DecodingTables make_decoding_tables() {
  DecodingTables tables{};
  u32 at = 0;
  for (const auto& frequencies : kFrequencies) {
    for (u32 symbol = 0; symbol < kSymbols; ++symbol) {
      for (u32 rank = 0; rank < frequencies[symbol]; ++rank)
        tables.slots[at++] = rank << 22 | u32{frequencies[symbol]} << 8 | symbol;
    }
  }
  return tables;
}

#ifndef __CUDACC__
inline constexpr EncodingTables kEncodingTables = make_encoding_tables();
inline constexpr DecodingTables kDecodingTables = make_decoding_tables();
#endif

}  // namespace widelane::bounded
