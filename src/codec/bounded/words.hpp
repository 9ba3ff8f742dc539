// Codes one 32-bit word of each level in a tile: prediction, and then rANS on the residuals. rANS
// is last in, first out, and the decoder goes down each panel, so the encoder goes up.
#pragma once

#include "codec/bounded/predictor.hpp"
#include "codec/bounded/residuals.hpp"
#include "codec/bounded/stage.hpp"

namespace widelane::WL_LEVEL {

/// The residual size that the contexts of a panel's first rows assume for the missing rows above.
WL_DEVICE u32 size_above_panel(const Predictor& predictor) { return (1U << predictor.spread) >> 1; }

/// A software pipeline that moves up a panel. A row's residuals need the words of the two rows
/// above it, and its contexts need the residuals of two more. So each step reads the words of row
/// r, computes the residuals of row r + 2, and codes row r + 4.
class RowEncoder {
 public:
  static constexpr int kLag = 4;

  /// Returns the folded residuals of row r + 2.
  WL_DEVICE RowLanes predict(const RowLanes& words, const Predictor& predictor,
                             const Adjacency& adjacency, u32 runs) {
    RowLanes above = words_;
    WL_UNROLL
    for (u32 order = 1; order <= 2; ++order) {
      if (order != predictor.order) continue;
      WL_UNROLL
      for (u32 k = 0; k < kRowRuns; ++k) {
        if (k < runs)
          above.runs[k] = differences(words_.runs[k], adjacency.before(words_, words, k), order);
      }
    }
    RowLanes folded = row_of(0);
    Lanes beside = 0U;
    WL_UNROLL
    for (u32 k = 0; k < kRowRuns; ++k) {
      if (k == runs) break;
      const Lanes left_over =
          differences_.runs[k] -
          weigh(above.runs[k], adjacency.above_shortfall(predictor.order, predictor.above, k));
      folded.runs[k] =
          fold_sign(k == 0 || adjacency.is_flat
                        ? left_over
                        : left_over - weigh(beside, kWholeWeight - predictor.beside[k]));
      beside = left_over;
    }
    differences_ = above;
    words_ = words;
    return folded;
  }

  /// Codes row r + 4, given the residuals of row r + 2 in `higher`. `narrow` says that the numbers
  /// have at most 16 bits, so their residuals need no cap.
  WL_DEVICE void code(const RowLanes& higher, const Predictor& predictor, const RowShape& shape,
                      bool narrow, const Code* codes, RansEncoder& encoder) {
    const auto size = [narrow](const Lanes& folded)
                          WL_LAMBDA { return narrow ? folded : size_of_residual(folded); };
    Residual residuals[kRowRuns] = {};
    Lanes marks = 0U;
    Lanes most_bits = 0U;
    WL_UNROLL
    for (u32 k = 0; k < kRowRuns; ++k) {
      if (k == shape.runs) break;
      const Mask by_plane = Lanes(k == 0 || shape.is_flat ? 0U : predictor.beside[k]) != 0U;
      const Lanes near = select(by_plane, folded_.runs[greater(k, 1U) - 1], above_.runs[k]);
      const Lanes context = context_of(size(above_.runs[k]), size(higher.runs[k]), size(near));
      residuals[k] = Residual::of(codes, Coding::usual(context), context, folded_.runs[k]);
      marks = marks | residuals[k].code.packed;
      most_bits = greatest(most_bits, residuals[k].plain_bits);
    }
    // Testing once for the whole row, instead of for each run, lets the runs' instructions
    // interleave.
    const bool usual =
        !any(((marks & bounded::kCodeEscapes) != 0U) | (most_bits >= kMostLowBits + 1));
    const auto each_run = [&](auto put) WL_LAMBDA {
      WL_UNROLL
      for (u32 step = 0; step < kRowRuns; ++step) {
        const u32 k = kRowRuns - 1 - step;
        if (k < shape.runs) put(residuals[k], shape.present(k));
      }
    };
    if (usual) {
      each_run([&](const Residual& one, const Mask& present)
                   WL_LAMBDA { one.put_in_one_step(encoder, present); });
    } else {
      each_run([&](const Residual& one, const Mask& present)
                   WL_LAMBDA { one.put(encoder, codes, present); });
    }
    folded_ = above_;
    above_ = higher;
  }

 private:
  RowLanes words_ = row_of(0);        // The words of row r + 1.
  RowLanes differences_ = row_of(0);  // The differences along row r + 2.
  RowLanes above_ = row_of(0);        // The folded residuals of row r + 3.
  RowLanes folded_ = row_of(0);       // The folded residuals of row r + 4.
};

/// Returns false as soon as the stream reaches `most_words`.
WL_DEVICE bool encode_words(const PanelRows& rows, const Predictor& predictor,
                            const WordMapping& mapping, ReadStage& stage, const Code* codes,
                            u32 most_words, RansEncoder& encoder) {
  constexpr int kLag = RowEncoder::kLag;
  const bool is_series = rows.is_series();
  for (u32 i = rows.panels(); i-- > 0;) {
    const Panel panel = rows.panel(i);
    const PanelRow top = rows.top(panel);
    const int last = static_cast<int>(panel.rows) - 1;
    RowEncoder coder;
    for (int r = last, count = 0; r >= -kLag; r -= count) {
      // The rows of a batch must all have the same shape. So a batch ends wherever one of the
      // pipeline's three rows enters or leaves the panel, or is the short last row.
      count = lesser<int>(ReadStage::kRows, r >= 0 ? r + 1 : r >= -2 ? r + 3 : r + 5);
      if (r + kLag > last) count = lesser(count, r + kLag - last);
      if (panel.last_columns != panel.columns && (r == last || r + kLag == last)) count = 1;
      if (r >= 0) {
        const PanelRow first = top.below(r + 1 - count, panel.columns_in(r));
        read_words(mapping, first, count, stage);
        if (r + 1 - count >= int{kPrefetchedRows}) first.prefetch_above();
      } else {
        for (u32 run = 0; run < 2 * kRowRuns; ++run) stage.put(run / kRowRuns, run % kRowRuns, 0U);
      }
      const auto code_batch = [&](const RowShape& shape, u32 columns, u32 absent,
                                  bool plain) WL_LAMBDA {
        for (u32 row = count; row-- > 0 && encoder.words() < most_words;) {
          RowLanes higher = coder.predict(stage.row(row, shape), predictor,
                                          {shape.is_flat, !plain && is_series}, shape.runs);
          WL_UNROLL
          for (u32 k = 0; k < kRowRuns; ++k)
            higher.runs[k] = select(shape.present(k), higher.runs[k], absent);
          coder.code(higher, predictor, {shape.is_flat, shape.runs, columns}, plain, codes,
                     encoder);
        }
      };
      const auto code_common = [&](const RowShape& shape) WL_LAMBDA {
        // Pictures and volumes of narrow numbers have the most rows for each byte, so they get a
        // specialised loop.
        if (rows.number_bytes <= 2 && !is_series) return code_batch(shape, shape.columns, 0, true);
        code_batch(shape, shape.columns, 0, false);
      };
      const u32 coded = r + kLag > last ? 0 : panel.columns_in(r + kLag);
      if (r < -2 || coded != panel.columns || !with_common_shape(top.shape, code_common)) {
        code_batch({top.shape.is_flat, top.shape.runs, r >= -2 ? panel.columns : 0}, coded,
                   r >= -2 ? 0 : size_above_panel(predictor), false);
      }
      if (encoder.words() >= most_words) return false;
    }
  }
  return true;
}

class RowDecoder {
 public:
  WL_DEVICE explicit RowDecoder(const Predictor& predictor)
      : above_(row_of(size_above_panel(predictor))), higher_(above_) {}

  WL_DEVICE const RowLanes& next(const Predictor& predictor, const RowShape& shape, bool is_series,
                                 const u32* slots, RansDecoder& decoder) {
    const Adjacency adjacency{shape.is_flat, is_series};
    decoder.top_up();
    Lanes left_over = 0U;
    WL_UNROLL
    for (u32 k = 0; k < kRowRuns; ++k) {
      if (k == shape.runs) break;
      const bool alone = k == 0 || shape.is_flat;
      // In `above_`, the runs before `k` have already been replaced by those of this row.
      const Lanes near = select(Lanes(alone ? 0U : predictor.beside[k]) != 0U,
                                above_.runs[greater(k, 1U) - 1], above_.runs[k]);
      const Lanes folded = take_residual(decoder, slots, shape.present(k),
                                         context_of(above_.runs[k], higher_.runs[k], near));
      higher_.runs[k] = above_.runs[k];
      above_.runs[k] = size_of_residual(folded);
      left_over = alone
                      ? unfold_sign(folded)
                      : unfold_sign(folded) + weigh(left_over, kWholeWeight - predictor.beside[k]);
      differences_.runs[k] =
          left_over + weigh(differences_.runs[k],
                            adjacency.above_shortfall(predictor.order, predictor.above, k));
    }
    sum_row(differences_, adjacency, shape.runs, predictor.order, words_);
    return words_;
  }

 private:
  RowLanes words_ = row_of(0);
  RowLanes differences_ = row_of(0);
  RowLanes above_;  // Sizes of residuals.
  RowLanes higher_;
};

WL_DEVICE void decode_words(const PanelRows& rows, const Predictor& predictor,
                            const WordMapping& mapping, WriteStage& stage, const u32* slots,
                            RansDecoder& decoder) {
  const bool is_series = rows.is_series();
  RowDecoder coder(predictor);
  rows.each_batch(WriteStage::kRows, [&](const PanelRow& first, u32 count, u32 index) WL_LAMBDA {
    if (index == 0) coder = RowDecoder(predictor);
    const auto decode_batch = [&](const RowShape& shape) WL_LAMBDA {
      for (u32 row = 0; row < count; ++row) {
        const RowLanes& words = coder.next(predictor, shape, is_series, slots, decoder);
        WL_UNROLL
        for (u32 k = 0; k < kRowRuns; ++k) {
          if (k < shape.runs) stage.put(row, k, words.runs[k]);
        }
      }
    };
    if (!with_common_shape(first.shape, decode_batch)) decode_batch(first.shape);
    write_words(mapping, first, count, stage);
  });
}

}  // namespace widelane::WL_LEVEL
