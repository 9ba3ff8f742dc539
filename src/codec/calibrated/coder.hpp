// A chunk's integer coefficients through rANS: each lane takes every 32nd component of a token.
//
// A coefficient's level is its component's plus its token's, and rises by four for each doubling of
// the expected size. The low levels each have a table. Higher ones use the top four tables, and
// send one more bit plain for each doubling.
#pragma once

#include <type_traits>

#include "codec/calibrated/section.hpp"
#include "codec/entropy/rans.hpp"
#include "codec/job.hpp"

namespace widelane::WL_LEVEL {

static_assert(kLanes == kComponentBlock);

/// A chunk starts with the count of its words and a level for each token. Its words and states
/// follow.
struct CoefficientChunk {
  u32 first;  ///< Its first token in the section.
  u32 tokens;

  WL_DEVICE CoefficientChunk(const calibrated::Section& section, u32 i)
      : first(i * tokens_in_chunk(section.rank)),
        tokens(lesser(tokens_in_chunk(section.rank), section.tokens - first)) {}

  static constexpr u32 kLevelsAt = sizeof(u32);
  [[nodiscard]] WL_DEVICE u32 words_at() const { return pad16(kLevelsAt + tokens); }
  [[nodiscard]] WL_DEVICE u32 states_at(u32 words) const { return words_at() + pad16(2 * words); }
  [[nodiscard]] WL_DEVICE u32 length(u32 words) const { return states_at(words) + 4 * kLanes; }
};

struct CoefficientModel {
  Lanes table;
  Lanes plain;  ///< The bits that are sent beside the symbol.

  /// Takes any bytes.
  WL_DEVICE CoefficientModel(const Lanes& components, std::int8_t token) {
    constexpr u32 kBias = 128;
    constexpr u32 kMostLevel = 55;
    constexpr u32 kFirstShared = kProfileTables - 4;
    const Lanes biased = components + static_cast<u32>(token + static_cast<int>(kBias));
    const Lanes raised = select(biased < kBias, 0U, biased - kBias);
    const Lanes level = select(raised < kMostLevel, raised, kMostLevel);
    plain = select(level < kFirstShared, 0U, (level - kFirstShared) >> 2U);
    table = level - (plain << 2U);
  }

  /// What a coefficient is raised by, so that its top bits are its symbol.
  [[nodiscard]] WL_DEVICE Lanes lift() const {
    return (Lanes(2 * calibrated::kZeroSymbol + 1) << plain) >> 1U;
  }
};

WL_DEVICE Lanes from_int16(const Lanes& bits) { return (bits ^ 0x8000U) - 0x8000U; }

WL_DEVICE Lanes levels_at(const calibrated::Section& section, u32 component) {
  return load_lanes<u8>(reinterpret_cast<const std::byte*>(section.levels + component));
}

WL_DEVICE void put_coefficient(RansEncoder& stream, const u32* codes, const CoefficientModel& model,
                               const Lanes& bits) {
  const Lanes lifted = from_int16(bits) + model.lift();
  const Lanes top = lifted >> model.plain;
  const Lanes code = gather(codes, model.table * kProfileSymbols +
                                       select(top < calibrated::kEscape, top, calibrated::kEscape));
  const Mask escaped = (code & 1U) != 0U;
  const Lanes count = select(escaped, 16U, model.plain);
  if (any(count != 0U)) {
    stream.put_lane_bits(select(escaped, bits, lifted) & ((Lanes(1U) << count) - 1U), count);
  }
  stream.put_symbol<kProfilePrecision>(all_lanes(), (code & 0xFFFFU) >> 1U, code >> 16U);
}

/// Returns the chunk's length. `Number` is the type of the section's matrices.
template <class Number>
WL_DEVICE u32 encode_coefficients(const calibrated::Section& section, u32 i, const u32* codes,
                                  std::byte* chunk) {
  using Integer = std::conditional_t<sizeof(Number) == sizeof(u16), u16, u32>;
  // So many steps' inputs are loaded at once, to pay for one trip to memory.
  constexpr u32 kBatch = kBytesAhead == 0 ? 1 : 8;
  const CoefficientChunk parts(section, i);
  RansEncoder stream(chunk + parts.words_at());
  for (u32 token = parts.first + parts.tokens; token-- > parts.first;) {
    const Integer* row = section.coefficients<Integer>(token);
    const std::int8_t level = section.token_levels[token];
    for (u32 left = section.rank / kLanes; left > 0; left -= lesser(left, kBatch)) {
      Lanes bits[kBatch];
      Lanes levels[kBatch];
      WL_UNROLL
      for (u32 k = 0; k < kBatch; ++k) {
        const u32 at = (left - lesser(k + 1, left)) * kLanes;
        bits[k] = load_lanes<Integer>(reinterpret_cast<const std::byte*>(row + at));
        levels[k] = levels_at(section, at);
      }
      WL_UNROLL
      for (u32 k = 0; k < kBatch; ++k) {
        if (k < left) put_coefficient(stream, codes, {levels[k], level}, bits[k] & 0xFFFFU);
      }
    }
  }
  const u32 words = stream.words();
  if (is_leader()) {
    store(chunk, words);
    for (u32 at = parts.kLevelsAt; at < parts.words_at(); ++at) {
      const u32 token = at - parts.kLevelsAt;
      chunk[at] =
          static_cast<std::byte>(token < parts.tokens ? section.token_levels[parts.first + token] : 0);
    }
    for (u32 at = parts.words_at() + 2 * words; at < parts.states_at(words); at += 2) {
      store(chunk + at, u16{0});
    }
  }
  store_lanes<u32>(chunk + parts.states_at(words), stream.state());
  return parts.length(words);
}

WL_DEVICE Lanes take_coefficient(RansDecoder& stream, const u32* slots,
                                 const CoefficientModel& model) {
  const Lanes slot =
      gather(slots, (model.table << kProfilePrecision) + stream.peek(kProfilePrecision));
  stream.take_symbol(all_lanes(), kProfilePrecision, slot >> 16U, (slot & 0xFFFFU) >> 6U);
  const Lanes symbol = slot & 63U;
  const Mask escaped = symbol == calibrated::kEscape;
  const Lanes count = select(escaped, 16U, model.plain);
  const Lanes value = (symbol << model.plain) - model.lift();
  if (!any(count != 0U)) return value;
  const Lanes bits = stream.take_lane_bits(count);
  return select(escaped, from_int16(bits), value + bits);
}

/// Calls emit(token, first component, 32 signed integers). Safe on any bytes; false if they break
/// the format's rules. `words` is left as the stream left it.
template <class Emit>
WL_DEVICE bool decode_coefficients(const calibrated::Section& section, u32 i, const Chunk& chunk,
                                   const u32* slots, WordReader& words, Emit emit) {
  const CoefficientChunk parts(section, i);
  const u32 count = load<u32>(chunk.bytes);
  if (count > chunk.length || parts.length(count) != chunk.length) return false;
  const Lanes state = load_lanes<u32>(chunk.bytes + parts.states_at(count));
  if (any(state < kLeastState)) return false;
  words.open(chunk.bytes, parts.words_at(), count);
  RansDecoder stream(words, state);
  for (u32 token = 0; token < parts.tokens; ++token) {
    const auto level = load<std::int8_t>(chunk.bytes + parts.kLevelsAt + token);
    Lanes levels = levels_at(section, 0);
    for (u32 k = 0; k < section.rank; k += kLanes) {
      const CoefficientModel model(levels, level);
      levels = levels_at(section, lesser(k + kLanes, section.rank - kLanes));
      stream.top_up();
      emit(parts.first + token, k, take_coefficient(stream, slots, model));
    }
  }
  words = stream.words();
  return stream.is_spent();
}

}  // namespace widelane::WL_LEVEL
