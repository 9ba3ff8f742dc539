// The model of a predicted chunk, as it is stored.
#pragma once

#include "codec/bounded/predictor.hpp"
#include "codec/bounded/stage.hpp"

namespace widelane::WL_LEVEL {

struct alignas(16) PredictedModel {
  u64 base;
  u64 step;
  u64 filler;
  u16 binade;
  u16 low_predictor;
  u16 high_predictor;
  u8 low_spread;
  u8 high_spread;

  WL_DEVICE static PredictedModel of(const WordMapping& mapping) {
    const Quantiser& quantiser = mapping.scale.quantiser;
    return {mapping.base,
            quantiser.step,
            quantiser.filler,
            static_cast<u16>(quantiser.binade),
            0,
            0,
            0,
            0};
  }

  [[nodiscard]] WL_DEVICE Quantiser quantiser() const { return {step, filler, binade}; }
  [[nodiscard]] WL_DEVICE Predictor predictor(bool high) const {
    return Predictor::of(high ? +high_predictor : +low_predictor,
                         high ? +high_spread : +low_spread);
  }
  WL_DEVICE void set_predictor(bool high, const Predictor& predictor) {
    if (high) {
      high_predictor = predictor.packed();
      high_spread = predictor.spread;
    } else {
      low_predictor = predictor.packed();
      low_spread = predictor.spread;
    }
  }
};
static_assert(sizeof(PredictedModel) == 32);

}  // namespace widelane::WL_LEVEL
