// rANS coding of a chunk's quantised coefficients. Lane j codes component j of every token, then
// component j + 32, and so on.
//
// A coefficient's level is the logarithm of its expected magnitude, with four levels for each
// doubling. It is the sum of its component's level and its token's. Each low level has its own
// table. Higher levels reuse the top four tables, and store one more raw bit for each doubling.
#pragma once

#include <type_traits>

#include "codec/calibrated/section.hpp"
#include "codec/entropy/rans.hpp"
#include "codec/job.hpp"

namespace widelane::WL_LEVEL {

static_assert(kLanes == kComponentBlock);

/// A chunk starts with the count of its words, and a level and a fineness for each token. Its words
/// and states follow.
struct CoefficientChunk {
  u32 first;  ///< Its first token in the section.
  u32 tokens;
  bool has_fineness;

  WL_DEVICE CoefficientChunk(const calibrated::Section& section, u32 i)
      : first(i * section.chunk_tokens),
        tokens(lesser(section.chunk_tokens, section.tokens - first)),
        has_fineness(section.has_fineness) {}

  static constexpr u32 kLevelsAt = sizeof(u32);
  [[nodiscard]] WL_DEVICE u32 fineness_at() const { return kLevelsAt + (tokens + 3) / 4 * 4; }
  [[nodiscard]] WL_DEVICE u32 words_at() const {
    return pad16(fineness_at() + (has_fineness ? tokens : 0));
  }
  [[nodiscard]] WL_DEVICE u32 states_at(u32 words) const { return words_at() + pad16(2 * words); }
  [[nodiscard]] WL_DEVICE u32 length(u32 words) const { return states_at(words) + 4 * kLanes; }
};

/// This bias keeps the sum of two levels from being negative.
inline constexpr u32 kLevelBias = 128;

struct CoefficientModel {
  Lanes table;
  Lanes plain;  ///< The number of raw bits that are stored beside the symbol.

  /// The level is clamped, so any bytes from a damaged chunk are safe.
  WL_DEVICE CoefficientModel(const Lanes& components, std::int8_t token) {
    constexpr u32 kZero = kLevelBias + calibrated::kLevelMargin;
    constexpr u32 kMostLevel = kZero + 55;
    constexpr u32 kFirstShared = kZero + kProfileTables - 4;
    const Lanes level = least(greatest(components + (kLevelBias + token), kZero), kMostLevel);
    plain = (greatest(level, kFirstShared) - kFirstShared) >> 2U;
    table = level - (plain << 2U) - kZero;
  }

  /// The bias that is added to a coefficient so that its top bits are its symbol.
  [[nodiscard]] WL_DEVICE Lanes lift() const {
    return (Lanes(2 * calibrated::kZeroSymbol + 1) << plain) >> 1U;
  }
};

WL_DEVICE Lanes from_int16(const Lanes& bits) { return (bits ^ 0x8000U) - 0x8000U; }

WL_DEVICE Lanes levels_at(const calibrated::Section& section, u32 component) {
  return load_lanes<u8>(reinterpret_cast<const std::byte*>(section.levels + component));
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
  // A GPU loads the inputs of this many steps while it codes the previous ones, to hide the latency
  // of memory.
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
  // Loads the 32 components from `k` on, for the last kBatch of the first `left` tokens, in reverse
  // order.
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
      const bool is_level = at < parts.fineness_at();
      const u32 token = at - (is_level ? parts.kLevelsAt : parts.fineness_at());
      const std::int8_t* from = is_level ? token_levels : section.token_fineness() + parts.first;
      chunk[at] = static_cast<std::byte>(token < parts.tokens ? from[token] : 0);
    }
    for (u32 at = parts.words_at() + 2 * words; at < parts.states_at(words); at += 2) {
      store(chunk + at, u16{0});
    }
  }
  store_lanes<u32>(chunk + parts.states_at(words), stream.state());
  return parts.length(words);
}

WL_DEVICE Lanes take_symbol(RansDecoder& stream, const u32* slots, const CoefficientModel& model) {
  const Lanes slot =
      gather(slots, (model.table << kProfilePrecision) + stream.peek(kProfilePrecision));
  stream.take_symbol(all_lanes(), kProfilePrecision, slot >> 16U, (slot & 0xFFFFU) >> 6U);
  return slot & 63U;
}

/// Decodes the raw bits that follow a symbol, and returns the coefficient.
WL_DEVICE Lanes take_rest(RansDecoder& stream, const CoefficientModel& model, const Lanes& symbol) {
  const Mask escaped = symbol == calibrated::kEscape;
  const Lanes bits = stream.take_lane_bits(select(escaped, 16U, model.plain));
  return select(escaped, from_int16(bits), (symbol << model.plain) + bits - model.lift());
}

/// The inputs for decoding four tokens: their levels and fineness, and the level and spread of each
/// lane's component.
struct FourTokens {
  static constexpr u32 kCount = sizeof(u32);

  u32 levels;
  u32 fineness;
  Lanes components;
  Lanes spreads;

  [[nodiscard]] WL_DEVICE CoefficientModel model(u32 j) const {
    return {components, static_cast<std::int8_t>(levels >> (8 * j))};
  }

  [[nodiscard]] WL_DEVICE float step(const calibrated::Section& section, u32 j) const {
    return section.step_with(static_cast<std::int8_t>(fineness >> (8 * j)));
  }

  /// Decodes four coefficients in each lane. It first assumes that none has raw bits or an escape,
  /// which needs no branch between the rANS steps, so a GPU can overlap other work with them. If
  /// that was wrong, it decodes them again.
  WL_DEVICE void take(RansDecoder& stream, const u32* slots, Lanes (&values)[kCount]) const {
    const CoefficientModel models[kCount] = {model(0), model(1), model(2), model(3)};
    if (!any((models[0].plain | models[1].plain | models[2].plain | models[3].plain) != 0U)) {
      RansDecoder speculative = stream;
      Lanes highest = 0U;
      WL_UNROLL
      for (u32 j = 0; j < kCount; ++j) {
        const Lanes symbol = take_symbol(speculative, slots, models[j]);
        highest = greatest(highest, symbol);
        values[j] = symbol - calibrated::kZeroSymbol;
      }
      if (!any(highest == calibrated::kEscape)) {
        stream = speculative;
        return;
      }
    }
    WL_UNROLL
    for (u32 j = 0; j < kCount; ++j)
      values[j] = take_rest(stream, models[j], take_symbol(stream, slots, models[j]));
  }
};

/// Decodes chunk `i`, and calls emit(destination, 32 signed integers, the float bits of their
/// spreads, the token's step). It is safe on any bytes, and returns false if they break the
/// format's rules. `words` receives the reader's final state.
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
  const auto fetch = [&](u32 k, u32 token) WL_LAMBDA -> FourTokens {
    return {load<u32>(chunk.bytes + parts.kLevelsAt + token),
            parts.has_fineness ? load<u32>(chunk.bytes + parts.fineness_at() + token) : 0,
            levels_at(section, k),
            load_lanes<u32>(reinterpret_cast<const std::byte*>(section.spreads + k))};
  };
  constexpr u32 kCount = FourTokens::kCount;
  Number* first = section.coefficients<Number>(parts.first);
  const u32 width = section.width();
  // The inputs are loaded one iteration early, because a GPU would otherwise wait for them.
  FourTokens next = fetch(0, 0);
  for (u32 k = 0, token = 0; k < section.rank;) {
    const FourTokens four = next;
    const u32 left = parts.tokens - token;
    Number* to = first + (token * width + k);
    token = left > kCount ? token + kCount : 0;
    k += token == 0 ? kLanes : 0;
    stream.top_up();
    next = fetch(lesser(k, section.rank - kLanes), token);
    if (left >= kCount) {
      Lanes values[kCount];
      four.take(stream, slots, values);
      WL_UNROLL
      for (u32 j = 0; j < kCount; ++j)
        emit(to + j * width, values[j], four.spreads, four.step(section, j));
      continue;
    }
    for (u32 j = 0; j < left; ++j) {
      const CoefficientModel model = four.model(j);
      emit(to + j * width, take_rest(stream, model, take_symbol(stream, slots, model)),
           four.spreads, four.step(section, j));
    }
  }
  words = stream.words();
  return stream.is_spent();
}

}  // namespace widelane::WL_LEVEL
