// A chunk's integer coefficients through rANS: each lane takes one component of every token, and
// then the 32nd after it.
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

/// Levels are added with this much to spare, so that the sum is never negative.
inline constexpr u32 kLevelBias = 128;

struct CoefficientModel {
  Lanes table;
  Lanes plain;  ///< The bits that are sent beside the symbol.

  /// Takes any bytes. `components` are levels with the bias.
  WL_DEVICE CoefficientModel(const Lanes& components, std::int8_t token) {
    constexpr u32 kMostLevel = kLevelBias + 55;
    constexpr u32 kFirstShared = kLevelBias + kProfileTables - 4;
    const Lanes level =
        least(greatest(components + static_cast<u32>(token), kLevelBias), kMostLevel);
    plain = (greatest(level, kFirstShared) - kFirstShared) >> 2U;
    table = level - (plain << 2U) - kLevelBias;
  }

  /// What a coefficient is raised by, so that its top bits are its symbol.
  [[nodiscard]] WL_DEVICE Lanes lift() const {
    return (Lanes(2 * calibrated::kZeroSymbol + 1) << plain) >> 1U;
  }
};

WL_DEVICE Lanes from_int16(const Lanes& bits) { return (bits ^ 0x8000U) - 0x8000U; }

WL_DEVICE Lanes levels_at(const calibrated::Section& section, u32 component) {
  return load_lanes<u8>(reinterpret_cast<const std::byte*>(section.levels + component)) +
         kLevelBias;
}

WL_DEVICE void put_coefficient(RansEncoder& stream, const Code* codes,
                               const CoefficientModel& model, const Lanes& bits) {
  const Lanes lifted = from_int16(bits) + model.lift();
  const Codes code = look_up(
      codes, model.table * kProfileSymbols + least(lifted >> model.plain, calibrated::kEscape));
  const Lanes escapes = code.packed & calibrated::kEscapeFlag;
  if (any((escapes | model.plain) != 0U)) {
    const Lanes count = select(escapes != 0U, 16U, model.plain);
    stream.put_lane_bits(select(escapes != 0U, bits, lifted) & ((Lanes(1U) << count) - 1U), count);
  }
  stream.put_code_and_bits<kProfilePrecision>(all_lanes(), code, 0U, 0U);
}

/// Returns the chunk's length. `Number` is the type of the section's matrices.
template <class Number>
WL_DEVICE u32 encode_coefficients(const calibrated::Section& section, u32 i, const Code* codes,
                                  std::byte* chunk) {
  using Integer = std::conditional_t<sizeof(Number) == sizeof(u16), u16, u32>;
  // A GPU loads so many steps' inputs while it codes the ones before, to cover the trip to memory.
  constexpr u32 kBatch = kLoadsAhead ? 4 : 1;
  struct Batch {
    Lanes bits[kBatch];
    std::int8_t tokens[kBatch];
    Lanes components;
  };
  const CoefficientChunk parts(section, i);
  const Integer* first = section.coefficients<Integer>(parts.first);
  const std::int8_t* token_levels = section.token_levels + parts.first;
  const u32 width = section.width();
  // The last of the first `left` tokens, in the components from `k`.
  const auto fetch = [&](u32 k, u32 left) __attribute__((always_inline)) {
    Batch batch;
    WL_UNROLL
    for (u32 j = 0; j < kBatch; ++j) {
      const u32 token = left - lesser(j + 1, left);
      batch.bits[j] =
          load_lanes<Integer>(reinterpret_cast<const std::byte*>(first + (token * width + k)));
      batch.tokens[j] = token_levels[token];
    }
    batch.components = levels_at(section, k);
    return batch;
  };

  RansEncoder stream(chunk + parts.words_at());
  u32 k = section.rank - kLanes;
  u32 left = parts.tokens;
  for (Batch batch = fetch(k, left); left > 0;) {
    const u32 count = lesser(left, kBatch);
    left -= count;
    if (left == 0 && k > 0) {
      k -= kLanes;
      left = parts.tokens;
    }
    const Batch next = fetch(k, left);
    WL_UNROLL
    for (u32 j = 0; j < kBatch; ++j) {
      if (j < count) {
        put_coefficient(stream, codes, {batch.components, batch.tokens[j]},
                        batch.bits[j] & 0xFFFFU);
      }
    }
    batch = next;
  }
  const u32 words = stream.words();
  if (is_leader()) {
    store(chunk, words);
    for (u32 at = parts.kLevelsAt; at < parts.words_at(); ++at) {
      const u32 token = at - parts.kLevelsAt;
      chunk[at] = static_cast<std::byte>(
          token < parts.tokens ? section.token_levels[parts.first + token] : 0);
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
  if (!any(escaped | (model.plain != 0U))) return symbol - calibrated::kZeroSymbol;
  const Lanes bits = stream.take_lane_bits(select(escaped, 16U, model.plain));
  return select(escaped, from_int16(bits), (symbol << model.plain) + bits - model.lift());
}

/// Calls emit(where, 32 signed integers, the bits of their spreads). Safe on any bytes; false if
/// they break the format's rules. `words` is left as the stream left it.
template <class Number, class Emit>
WL_DEVICE bool decode_coefficients(const calibrated::Section& section, u32 i, const Chunk& chunk,
                                   const u32* slots, WordReader& words, Emit emit) {
  const CoefficientChunk parts(section, i);
  const u32 count = load<u32>(chunk.bytes);
  if (count > chunk.length || parts.length(count) != chunk.length) return false;
  const Lanes state = load_lanes<u32>(chunk.bytes + parts.states_at(count));
  if (any(state < kLeastState)) return false;
  words.open(chunk.bytes, parts.words_at(), count);
  RansDecoder stream(words, state);
  const auto* spreads = reinterpret_cast<const std::byte*>(section.spreads);
  // Each is loaded a turn early, as a GPU would otherwise wait for it.
  Lanes next_levels = levels_at(section, 0);
  Lanes next_spreads = load_lanes<u32>(spreads);
  for (u32 k = 0; k < section.rank; k += kLanes) {
    const Lanes levels = next_levels;
    const Lanes own_spreads = next_spreads;
    const u32 next = lesser(k + kLanes, section.rank - kLanes);
    next_levels = levels_at(section, next);
    next_spreads = load_lanes<u32>(spreads + next * sizeof(float));
    Number* to = section.coefficients<Number>(parts.first) + k;
    for (u32 token = 0; token < parts.tokens; token += sizeof(u32)) {
      const u32 four = load<u32>(chunk.bytes + parts.kLevelsAt + token);
      stream.top_up();
      WL_UNROLL
      for (u32 j = 0; j < sizeof(u32); ++j, to += section.width()) {
        if (token + j == parts.tokens) break;
        const CoefficientModel model(levels, static_cast<std::int8_t>(four >> (8 * j)));
        emit(to, take_coefficient(stream, slots, model), own_spreads);
      }
    }
  }
  words = stream.words();
  return stream.is_spent();
}

}  // namespace widelane::WL_LEVEL
