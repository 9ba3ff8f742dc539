// Decodes a predicted tile.
#pragma once

#include "codec/bounded/model.hpp"
#include "codec/bounded/words.hpp"
#include "codec/job.hpp"

namespace widelane::WL_LEVEL {

/// Whether a chunk is for PlaneDecoder. An uncoded chunk may look like one by chance, which is
/// harmless, because decode_tile() handles those before it calls any decoder.
WL_DEVICE bool has_planes(const Chunk& chunk) {
  return chunk.length > 0 && load<ChunkMode>(chunk.bytes) == ChunkMode::kPlanes;
}

/// The decoder's working memory, which is shared memory on a GPU.
struct PanelDecoding {
  WriteStage stage;
  WordMapping mapping;
};

class PanelDecoder {
 public:
  WL_DEVICE PanelDecoder(const Encoding& encoding, const u32* slots, PanelDecoding* smem)
      : encoding_(encoding), slots_(slots), smem_(*smem) {}

  /// False if the head or the model is not that of a predicted chunk.
  WL_DEVICE bool decode(const std::byte* chunk, const ChunkHead& head, RansDecoder& decoder,
                        const PanelRows& rows) const {
    const bool wide = rows.number_bytes == 8 && head.mode == ChunkMode::kWideLevels;
    if (!wide && head.mode != ChunkMode::kLevels) return false;
    if (head.value != sizeof(PredictedModel)) return false;
    const NumberType type{rows.number_bytes, encoding_};
    for (u32 word = 0; word < (wide ? 2 : 1); ++word) {
      const auto model = load<PredictedModel>(chunk + sizeof head);
      const Predictor predictor = model.predictor(word == 1);
      if (!type.accepts(model.quantiser()) || predictor.order > 2 || predictor.spread > kMostSpread)
        return false;
      broadcast(smem_.mapping, {scale_of(type, model.quantiser()), model.base, wide, word == 1});
      decode_words(rows, predictor, smem_.mapping, smem_.stage, slots_, decoder);
    }
    return true;
  }

 private:
  Encoding encoding_;
  const u32* slots_;
  PanelDecoding& smem_;
};

}  // namespace widelane::WL_LEVEL
