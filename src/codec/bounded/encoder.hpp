// Codes a tile of panels by prediction, or exactly by byte planes where that is smaller.
#pragma once

#include "codec/bounded/choice.hpp"
#include "codec/bounded/model.hpp"
#include "codec/bounded/quantiser.hpp"
#include "codec/lossless/plane_coder.hpp"

namespace widelane::WL_LEVEL {

/// The encoder's working memory, which is shared memory on a GPU.
struct PanelEncoding {
  union {
    ReadStage stage;
    PlaneEncoding planes;
  };
  WordMapping mapping;
};

class PanelEncoder {
 public:
  WL_DEVICE PanelEncoder(const Layout& layout, const Code* codes, PanelEncoding* smem)
      : layout_(layout), codes_(codes), smem_(*smem) {}

  /// Returns the chunk's length, or kGaveUp.
  WL_DEVICE u32 encode(const PanelRows& rows, std::byte* chunk) const {
    choose_mapping(rows);
    PredictedModel model = PredictedModel::of(smem_.mapping);
    u32 guess = 0;
    for (u32 word = smem_.mapping.wide ? 2 : 1; word-- > 0;) {
      broadcast(smem_.mapping.high, word == 1);
      const Choice choice = choose_predictor(rows, smem_.mapping, smem_.stage);
      model.set_predictor(word == 1, choice.predictor);
      guess += choice.bytes;
    }
    if (guess == 0 && !smem_.mapping.wide && !has_any_word(rows))
      return write_constant_chunk(chunk, number_at_base());

    // Byte planes are lossless, so they are tried only if prediction is lossless too, or compresses
    // poorly.
    const bool exact = layout_.encoding.is_float() ? layout_.bound == 0 : layout_.bound < 1;
    const bool tries_planes = exact || guess > rows.stored_bytes() / 4 * 3;
    const u32 plane_bytes = tries_planes ? estimate_planes(rows, sample_spacing(rows)) : kGaveUp;
    const u32 safe = plane_bytes - plane_bytes / 16;
    if (!exact || guess <= safe) {
      const u32 length = predict(rows, model, chunk);
      if (length != kGaveUp && (length <= safe || length < estimate_planes(rows, 1) + kOverhead))
        return length;
    }
    sync_lanes();
    return PlaneEncoder{&smem_.planes}.encode(rows, chunk);
  }

 private:
  static constexpr u32 kOverhead = sizeof(ChunkHead) + kLanes * sizeof(u32);

  // Chooses the tile's quantiser and base level. The base is the median of a middle row, because
  // for data that is mere noise the centre is the best prediction.
  WL_DEVICE void choose_mapping(const PanelRows& rows) const {
    const NumberType type = rows.type();
    const Scale scale =
        scale_of(type, choose_quantiser(rows, type, Bound(layout_.bound), smem_.stage));
    const Panel panel = rows.panel(0);
    const u32 middle = (panel.rows - 1) / 2;
    const PanelRow row = rows.top(panel).below(middle, panel.columns_in(middle));
    const u64 level = with_levels(type, [&]<class Levels>() -> u64 {
      return Levels(scale).level_of(load<typename Levels::Bits>(row.bytes));
    });
    WordMapping& mapping = smem_.mapping;
    broadcast(mapping, {scale, level, false, false});
    read_words(mapping, row, 1, smem_.stage);
    broadcast(mapping.base,
              level + widen_word(median_of(smem_.stage.get(0, 0), row.shape.count(0))));
    if (type.bytes < 8) return;
    broadcast(mapping.high, true);
    broadcast(mapping.wide, has_any_word(rows));
  }

  [[nodiscard]] WL_DEVICE bool has_any_word(const PanelRows& rows) const {
    Lanes found = 0U;
    rows.each_batch(ReadStage::kRows, [&](const PanelRow& first, u32 count, u32 /*index*/) {
      if (any(found != 0U)) return;
      read_words(smem_.mapping, first, count, smem_.stage);
      smem_.stage.each_run(first, count, [&](u32 /*row*/, u32 k, const Lanes& words) WL_LAMBDA {
        found = found | select(first.shape.present(k), words, 0U);
      });
    });
    return any(found != 0U);
  }

  [[nodiscard]] WL_DEVICE u64 number_at_base() const {
    const WordMapping& mapping = smem_.mapping;
    return with_levels(mapping.scale.type, [&]<class Levels>() -> u64 {
      return Levels(mapping.scale).number_of(mapping.base);
    });
  }

  /// Estimates the size of the tile as byte planes, from one row in `every`.
  [[nodiscard]] WL_DEVICE u32 estimate_planes(const PanelRows& rows, u32 every) const {
    u32 bytes = 0;
    for (u32 plane = 0; plane < rows.number_bytes; ++plane) {
      clear_counts(smem_.planes);
      rows.each_sample(every, [&](const PanelRow& row, u32 /*index*/) {
        count_bytes(row, plane, smem_.planes);
      });
      sync_lanes();
      bytes += estimate_plane(smem_.planes.counts, rows.count());
    }
    sync_lanes();
    return bytes;
  }

  WL_DEVICE u32 predict(const PanelRows& rows, const PredictedModel& model,
                        std::byte* chunk) const {
    const bool wide = smem_.mapping.wide;
    const ChunkHead head{wide ? ChunkMode::kWideLevels : ChunkMode::kLevels, {}, 0, sizeof model};
    if (is_leader()) store(chunk + sizeof head, model);
    RansEncoder encoder(chunk + head.words_at());
    for (u32 word = wide ? 2 : 1; word-- > 0;) {
      broadcast(smem_.mapping.high, word == 1);
      if (!encode_words(rows, model.predictor(word == 1), smem_.mapping, smem_.stage, codes_,
                        rows.stored_bytes() / 2, encoder)) {
        return kGaveUp;
      }
    }
    return close_chunk(chunk, head, encoder);
  }

  const Layout& layout_;
  const Code* codes_;
  PanelEncoding& smem_;
};

}  // namespace widelane::WL_LEVEL
