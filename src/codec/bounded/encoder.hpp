// Codes a tile of panels by prediction, or exactly by byte planes where that is smaller.
#pragma once

#include "codec/bounded/choice.hpp"
#include "codec/bounded/ladder.hpp"
#include "codec/bounded/model.hpp"
#include "codec/lossless/plane_coder.hpp"

namespace widelane::WL_LEVEL {

/// Reads one word of the levels in a row.
template <class Levels>
struct WordSource {
  using Bits = typename Levels::Bits;

  Levels levels;
  typename Levels::Level base;
  bool high;

  WL_DEVICE void operator()(const PanelRow& row, RowLanes& words) const {
    WL_UNROLL_ON_GPU
    for (u32 k = 0; k < kRowRuns; ++k) {
      words.runs[k] = load_mapped<Bits>(
          row.run(k).bytes, row.counts[k], row.stride,
          [*this](Bits bits) { return word_of(levels.level_of(bits) - base, high); });
    }
  }
};

template <class Read>
WL_STAGE bool has_any_word(const PanelRows& rows, const Read& read) {
  Lanes found = 0U;
  rows.each_row([&](const PanelRow& row) {
    RowLanes words;
    read(row, words);
    WL_UNROLL
    for (u32 k = 0; k < kRowRuns; ++k) found = found | select(row.present(k), words.runs[k], 0U);
  });
  return any(found != 0U);
}

/// About the length of a chunk of planes, from one row in `every`.
WL_STAGE u32 estimate_planes(const PanelRows& rows, u32 every, PlaneEncoding& room) {
  u32 bytes = 0;
  for (u32 plane = 0; plane < rows.number_bytes; ++plane) {
    clear_counts(room);
    rows.each_sample(every, [&](const Panel& panel, u32 index) {
      count_bytes(rows.row(panel, index), plane, room);
    });
    sync_lanes();
    bytes += estimate_plane(room.counts, rows.count());
  }
  return bytes;
}

WL_STAGE u32 encode_planes(const PanelRows& rows, PlaneEncoding& room, std::byte* chunk) {
  sync_lanes();
  return PlaneEncoder{&room}.encode(rows, chunk);
}

template <class Levels>
class PanelEncoder {
 public:
  WL_DEVICE PanelEncoder(const Layout& layout, const Code* codes, PlaneEncoding* room)
      : layout_(layout), codes_(codes), room_(*room) {}

  /// Returns the chunk's length, or kGaveUp.
  WL_DEVICE u32 encode(const PanelRows& rows, std::byte* chunk) const {
    const Ladder ladder = choose_ladder<Levels>(rows, layout_.encoding, layout_.bound);
    Source source{Levels(ladder, layout_.encoding), 0, false};
    centre(rows, source);
    const auto& read = erased<ReadRow>(source);
    const Choice low = choose_predictor(rows, read);
    Choice high{};
    bool wide = false;
    if constexpr (sizeof(Bits) == 8) {
      source.high = true;
      wide = has_any_word(rows, read);
      if (wide) high = choose_predictor(rows, read);
      source.high = false;
    }
    if (!wide && low.bytes == 0 && !has_any_word(rows, read))
      return write_constant_chunk(chunk, source.levels.number_of(source.base));

    // Byte planes keep every bit, so they rarely beat levels that have dropped many.
    const bool exact = layout_.bound < (Levels::kIsFloat ? 0x1p-1074 : 1);
    const u32 guess = low.bytes + high.bytes;
    const bool has_rival = exact || guess > rows.stored_bytes() / 4;
    const u32 rival = has_rival ? estimate_planes(rows, sample_spacing(rows), room_) : kGaveUp;
    const u32 safe = rival - rival / 16;
    if (!exact || guess <= safe) {
      const u32 length = predict(rows, ladder, source, wide, low.predictor, high.predictor, chunk);
      if (length != kGaveUp &&
          (length <= safe || length - kChunkOverhead < estimate_planes(rows, 1, room_))) {
        return length;
      }
    }
    return encode_planes(rows, room_, chunk);
  }

 private:
  using Bits = typename Levels::Bits;
  using Level = typename Levels::Level;
  using Source = WordSource<Levels>;
  static constexpr u32 kChunkOverhead = sizeof(ChunkHead) + kLanes * sizeof(u32);

  // Noise is best predicted by its centre, which the base then is.
  WL_DEVICE static void centre(const PanelRows& rows, Source& source) {
    const Panel panel = rows.panel(0);
    const PanelRow row = rows.row(panel, (panel.rows - 1) / 2);
    source.base = source.levels.level_of(load<Bits>(row.bytes));
    RowLanes words;
    erased<ReadRow>(source)(row, words);
    source.base += static_cast<Level>(widen_word(median_of(words.runs[0], row.counts[0])));
  }

  WL_DEVICE u32 predict(const PanelRows& rows, const Ladder& ladder, Source source, bool wide,
                        const Predictor& low, const Predictor& high, std::byte* chunk) const {
    const ChunkHead head{
        wide ? ChunkMode::kWideLevels : ChunkMode::kLevels, {}, 0, sizeof(PredictedModel)};
    if (is_leader()) {
      store(chunk + sizeof head,
            PredictedModel{source.base,
                           ladder.step,
                           ladder.filler,
                           static_cast<u16>(ladder.binade),
                           {low.packed(), high.packed()},
                           {static_cast<u8>(low.spread), static_cast<u8>(high.spread)}});
    }
    RansEncoder encoder(chunk + head.words_at());
    for (u32 word = wide ? 2 : 1; word-- > 0;) {
      source.high = word == 1;
      const Predictor predictor = source.high ? high : low;
      if (!encode_words(rows, predictor, erased<ReadRow>(source), codes_, rows.stored_bytes() / 2,
                        encoder)) {
        return kGaveUp;
      }
    }
    return close_chunk(chunk, head, encoder);
  }

  const Layout& layout_;
  const Code* codes_;
  PlaneEncoding& room_;
};

}  // namespace widelane::WL_LEVEL
