// The model of a predicted chunk, and how a level splits into the words that are predicted.
#pragma once

#include "codec/bounded/levels.hpp"

namespace widelane::WL_LEVEL {

struct alignas(16) PredictedModel {
  u64 base;  ///< The level that words count from.
  u64 step;
  u64 filler;
  u16 binade;
  u16 predictors[2];  ///< Of the low words, and of the high ones.
  u8 spreads[2];

  [[nodiscard]] WL_DEVICE Ladder ladder() const { return {step, filler, binade}; }
};
static_assert(sizeof(PredictedModel) == 32);

/// The low word is signed, so that a tile whose levels are near the base needs no high words.
WL_DEVICE u64 widen_word(u32 low) { return static_cast<u64>(static_cast<std::int32_t>(low)); }

template <class Level>
WL_DEVICE u32 word_of(Level offset, bool high) {
  const auto low = static_cast<u32>(offset);
  return sizeof(Level) == 8 && high ? static_cast<u32>((offset - widen_word(low)) >> 32) : low;
}

}  // namespace widelane::WL_LEVEL
