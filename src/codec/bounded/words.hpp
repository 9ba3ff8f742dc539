// Codes one 32-bit word of each level in a tile: prediction, then the residuals. The decoder goes
// down each panel, so the encoder goes up.
#pragma once

#include "codec/bounded/predictor.hpp"
#include "codec/bounded/residuals.hpp"

namespace widelane::WL_LEVEL {

/// Functions that move a row's words from and to the tensor.
using ReadRow = void(const PanelRow&, RowLanes&);
using WriteRow = void(const PanelRow&, const RowLanes&);

WL_DEVICE RowLanes row_of(u32 value) { return {{value, value, value, value}}; }

/// What the contexts of a panel's first rows see above them.
WL_DEVICE u32 size_above_panel(const Predictor& predictor) { return (1U << predictor.spread) >> 1; }

/// Turns rows of words, from the last one up, into folded residuals.
class Differencer {
 public:
  WL_DEVICE Differencer(const Joints& joints, const Predictor& predictor)
      : joints_(joints), predictor_(predictor) {}

  /// Takes row r, and returns the residuals of row r + 2.
  WL_DEVICE RowLanes next(const RowLanes& words) {
    RowLanes folded;
    Lanes beside = 0U;
    WL_UNROLL
    for (u32 k = 0; k < kRowRuns; ++k) {
      const u32 order = predictor_.order;
      const Lanes above = differences(words_.runs[k], joints_.before(words_, words, k), order);
      const Lanes left_over =
          differences_.runs[k] - weigh(above, joints_.above_weight(order, predictor_.above, k));
      folded.runs[k] =
          fold_sign(k == 0 ? left_over : left_over - weigh(beside, predictor_.beside[k]));
      beside = left_over;
      differences_.runs[k] = above;
    }
    words_ = words;
    return folded;
  }

 private:
  Joints joints_;
  const Predictor& predictor_;
  RowLanes words_ = row_of(0);
  RowLanes differences_ = row_of(0);
};

/// False if the stream passes `most_words`.
template <class Read>
WL_STAGE bool encode_words(const PanelRows& rows, const Predictor& predictor, const Read& read,
                           const Code* codes, u32 most_words, RansEncoder& stream) {
  // A row's residuals need two rows above it, and its contexts the residuals of two more.
  constexpr int kLag = 4;
  RansEncoder encoder = stream;
  for (u32 i = rows.panels(); i-- > 0;) {
    const Panel panel = rows.panel(i);
    const int last = static_cast<int>(panel.rows) - 1;
    const PanelRow top = rows.row(panel, 0);
    const PanelRow bottom = rows.row(panel, last);
    PanelRow place = bottom;
    Differencer differencer(Joints(rows), predictor);
    RowLanes folded = row_of(0);
    RowLanes above = row_of(0);
    for (int index = last; index >= -kLag; --index) {
      RowLanes words = row_of(0);
      if (index >= 0) read(place, words);
      if (index > 0) {
        std::byte* const bytes = place.bytes - rows.pitch();
        place = top;
        place.bytes = bytes;
        place.prefetch_row(-static_cast<std::int64_t>(rows.pitch()) * lesser(index - 1, 4));
      }
      RowLanes higher = differencer.next(words);
      WL_UNROLL
      for (u32 k = 0; k < kRowRuns; ++k) {
        higher.runs[k] = index + 2 < 0 ? size_above_panel(predictor)
                                       : select(top.present(k), higher.runs[k], 0U);
      }
      if (index + kLag <= last) {
        WL_UNROLL
        for (int k = kRowRuns - 1; k >= 0; --k) {
          if (top.counts[k] == 0) continue;
          const Lanes size = size_of_residual(above.runs[k]);
          const Context context(
              size, size_of_residual(higher.runs[k]),
              predictor.beside[k] == 0 ? size : size_of_residual(folded.runs[greater(k - 1, 0)]));
          const u32 count = index + kLag == last ? bottom.counts[k] : top.counts[k];
          put_residual(encoder, codes, lane_index() < count, context, folded.runs[k]);
        }
        if (encoder.words() >= most_words) return false;
      }
      folded = above;
      above = higher;
    }
  }
  stream = encoder;
  return true;
}

template <class Write>
WL_STAGE void decode_words(const PanelRows& rows, const Predictor& predictor, const Write& write,
                           const u32* slots, RansDecoder& stream) {
  const Joints joints(rows);
  const u32 order = predictor.order;
  RansDecoder decoder = stream;
  for (u32 i = 0; i < rows.panels(); ++i) {
    const Panel panel = rows.panel(i);
    PanelRow place = rows.row(panel, 0);
    // Each run is replaced in turn, so those from `k` on are still of the row above.
    RowLanes words = row_of(0);
    RowLanes differences = row_of(0);
    RowLanes above = row_of(size_above_panel(predictor));
    RowLanes higher = above;
    for (u32 index = 0; index < panel.rows; ++index, place.bytes += rows.pitch()) {
      if (index + 1 == panel.rows) place = rows.row(panel, index);
      decoder.top_up();
      Lanes left_over = 0U;
      WL_UNROLL
      for (u32 k = 0; k < kRowRuns; ++k) {
        if (place.counts[k] == 0) break;
        const Context context(
            above.runs[k], higher.runs[k],
            predictor.beside[k] == 0 ? above.runs[k] : above.runs[greater(k, 1U) - 1]);
        const Lanes folded = take_residual(decoder, slots, place.present(k), context);
        higher.runs[k] = above.runs[k];
        above.runs[k] = size_of_residual(folded);
        left_over = k == 0 ? unfold_sign(folded)
                           : unfold_sign(folded) + weigh(left_over, predictor.beside[k]);
        differences.runs[k] =
            left_over + weigh(differences.runs[k], joints.above_weight(order, predictor.above, k));
        words.runs[k] = sums(differences.runs[k], joints.before(words, words, k), order);
      }
      write(place, words);
    }
  }
  stream = decoder;
}

}  // namespace widelane::WL_LEVEL
