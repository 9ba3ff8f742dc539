// The float coder's 16 tables, as its two directions look them up.
//
// A symbol is a sign and one of 31 half-octaves in a channel's window: 32 * sign + half-octave.
// Symbol 31 is the escape, for whatever has no slots.
#pragma once

#include "codec/entropy/code.hpp"
#include "codec/lossless/frequencies.hpp"
#include "core/dtype.hpp"

namespace widelane::lossless {

inline constexpr u32 kTables = 16;
inline constexpr u32 kSymbols = 64;
inline constexpr u32 kEscape = 31;
inline constexpr u32 kPrecision = 10;
inline constexpr u32 kSlots = 1U << kPrecision;
/// The mantissa bits that share a step with the symbol.
inline constexpr u32 kPlainBits = 16 - kPrecision;

/// In Code::packed, where the first slot leaves it free.
inline constexpr u32 kCodeEscapes = 1U << 15;
/// A slot's entry is rank << 22 | sign << 21 | half-octave << 12 | escape << 10 | slots, so that
/// one shift and one mask put the symbol where a bfloat16 has it.
inline constexpr u32 kSlotEscapes = 1U << 10;

struct alignas(16) EncodingTables {
  Code codes[kTables * kSymbols];
};
struct alignas(16) DecodingTables {
  u32 slots[kTables * kSlots];
};

constexpr EncodingTables make_encoding_tables() {
  EncodingTables tables{};
  for (u32 table = 0; table < kTables; ++table) {
    const u32 base = table * kSymbols;
    for (u32 symbol = 0, first = 0; symbol < kSymbols; first += kFrequencies[table][symbol++]) {
      const u32 slots = kFrequencies[table][symbol];
      if (slots > 0) tables.codes[base + symbol] = Code::of(first, slots);
    }
    tables.codes[base + kEscape].packed |= kCodeEscapes;
    for (u32 symbol = 0; symbol < kSymbols; ++symbol) {
      if (kFrequencies[table][symbol] == 0)
        tables.codes[base + symbol] = tables.codes[base + kEscape];
    }
  }
  return tables;
}

constexpr DecodingTables make_decoding_tables() {
  DecodingTables tables{};
  u32 at = 0;
  for (const auto& frequencies : kFrequencies) {
    for (u32 symbol = 0; symbol < kSymbols; ++symbol) {
      const u32 entry = (symbol / 32) << 21 | (symbol % 32) << 12 |
                        (symbol == kEscape ? kSlotEscapes : 0) | frequencies[symbol];
      for (u32 rank = 0; rank < frequencies[symbol]; ++rank)
        tables.slots[at++] = rank << 22 | entry;
    }
  }
  return tables;
}

#ifndef __CUDACC__
inline constexpr EncodingTables kEncodingTables = make_encoding_tables();
inline constexpr DecodingTables kDecodingTables = make_decoding_tables();
#endif

/// Calls `use` with `number` as a template argument.
template <class Use>
auto with_number(Number number, Use use) {
  if (number == Number::kBFloat16) return use.template operator()<Number::kBFloat16>();
  if (number == Number::kFloat16) return use.template operator()<Number::kFloat16>();
  if (number == Number::kFloat32) return use.template operator()<Number::kFloat32>();
  if (number == Number::kFloat64) return use.template operator()<Number::kFloat64>();
  return use.template operator()<Number::kOpaque>();
}

}  // namespace widelane::lossless
