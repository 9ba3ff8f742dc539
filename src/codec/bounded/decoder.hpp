// Decodes a predicted tile. Where levels have two words, the low ones wait in the tensor.
#pragma once

#include "codec/bounded/model.hpp"
#include "codec/bounded/words.hpp"
#include "codec/job.hpp"

namespace widelane::WL_LEVEL {

/// Whether a chunk is one for PlaneDecoder. A stored one may seem so, and any decoder takes that.
WL_DEVICE bool has_planes(const Chunk& chunk) {
  return chunk.length > 0 && load<ChunkMode>(chunk.bytes) == ChunkMode::kPlanes;
}

/// Writes the numbers of a row from their words.
template <class Levels>
struct WordSink {
  using Bits = typename Levels::Bits;
  using Level = typename Levels::Level;
  static constexpr bool kMayBeWide = sizeof(Bits) == 8;

  Levels levels;
  Level base;
  bool wide;
  bool high;

  WL_DEVICE void operator()(const PanelRow& row, const RowLanes& words) const {
    const auto number = [*this](u32 word, Bits low) -> Bits {
      if constexpr (kMayBeWide) {
        if (wide && !high) return widen_word(word);
        return levels.number_of(base + (high ? low + (u64{word} << 32) : widen_word(word)));
      } else {
        return levels.number_of(base + word);
      }
    };
    WL_UNROLL_ON_GPU
    for (u32 k = 0; k < kRowRuns; ++k) {
      if (row.counts[k] == 0) break;
      store_mapped<Bits>(row.run(k).bytes, words.runs[k], row.counts[k], row.stride,
                         kMayBeWide && high, number);
    }
  }
};

template <class Levels>
class PanelDecoder {
 public:
  WL_DEVICE PanelDecoder(const Encoding& encoding, const u32* slots)
      : encoding_(encoding), slots_(slots) {}

  /// False if the head or the model is not that of a predicted chunk.
  WL_DEVICE bool decode(const std::byte* chunk, const ChunkHead& head, RansDecoder& decoder,
                        const PanelRows& rows) const {
    using Sink = WordSink<Levels>;
    const bool wide = Sink::kMayBeWide && head.mode == ChunkMode::kWideLevels;
    if (!wide && head.mode != ChunkMode::kLevels) return false;
    if (head.value != sizeof(PredictedModel)) return false;
    const auto model = load<PredictedModel>(chunk + sizeof head);
    if (!Levels::accepts(model.ladder(), encoding_)) return false;
    Sink sink{Levels(model.ladder(), encoding_), static_cast<typename Levels::Level>(model.base),
              wide, false};
    for (u32 word = 0; word < (wide ? 2 : 1); ++word) {
      sink.high = word == 1;
      const Predictor predictor = sink.high ? Predictor::of(model.predictors[1], model.spreads[1])
                                            : Predictor::of(model.predictors[0], model.spreads[0]);
      if (predictor.order > 2 || predictor.spread > kMostSpread) return false;
      decode_words(rows, predictor, erased<WriteRow>(sink), slots_, decoder);
    }
    return true;
  }

 private:
  Encoding encoding_;
  const u32* slots_;
};

}  // namespace widelane::WL_LEVEL
