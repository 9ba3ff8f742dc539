// How the encoder chooses a predictor from a sample of a tile's rows. The costs are integers, so
// that every machine makes the same choice.
#pragma once

#include "codec/bounded/words.hpp"
#include "codec/lossless/plane_model.hpp"

namespace widelane::WL_LEVEL {

/// One row in this many is sampled. The spacing is odd, so that it does not alias with a period in
/// the data.
WL_DEVICE u32 sample_spacing(const PanelRows& rows) {
  // One-byte numbers get a smaller sample, because for them the choice is a large part of the time.
  return rows.rows() / (rows.number_bytes == 1 ? 8 : 12) | 1;
}

/// The estimated cost of a residual, in eighths of a bit: nothing for 0, 3 bits for 1 and -1, and
/// one more bit for each doubling.
WL_DEVICE Lanes cost_of(const Mask& present, const Lanes& residual) {
  constexpr u32 kFree = (127 - 3) * 8;
  return select(present, greatest((float_bits(residual) << 1) >> 21, kFree) - kFree, 0U);
}

struct Choice {
  Predictor predictor;
  u32 bytes;  ///< The estimated size of the whole tile with this predictor.
};

/// A sampled row, together with the row above it.
class SampledRow {
 public:
  WL_DEVICE SampledRow(const PanelRows& rows, const PanelRow& row, u32 index,
                       const WordMapping& mapping, ReadStage& stage)
      : shape_(row.shape), adjacency_{rows.is_flat(), rows.is_series()} {
    PanelRow first = row;
    if (index > 0) first.bytes -= row.pitch;
    read_words(mapping, first, index > 0 ? 2 : 1, stage);
    words_ = stage.row(index > 0 ? 1 : 0, shape_);
    above_ = index > 0 ? stage.row(0, shape_) : row_of(0);
  }

  /// The lanes of run `k` whose residuals count towards the cost. In a series the first two lanes
  /// do not, because they would need a third row.
  [[nodiscard]] WL_DEVICE Mask counts(u32 k) const {
    return shape_.present(k) & (lane_index() >= (adjacency_.is_series ? 2U : 0U));
  }

  [[nodiscard]] WL_DEVICE Lanes left_over(u32 k, u32 order, u32 weight) const {
    const Lanes here = differences(words_.runs[k], adjacency_.before(words_, above_, k), order);
    const Lanes upper = differences(above_.runs[k], adjacency_.before(above_, above_, k), order);
    return here - weigh(upper, adjacency_.above_shortfall(order, weight, k));
  }

 private:
  RowShape shape_;
  Adjacency adjacency_;
  RowLanes words_;
  RowLanes above_;
};

/// Chooses the weights of the prediction from the previous plane, and returns the sample's cost
/// with them.
WL_DEVICE u32 choose_between_planes(const PanelRows& rows, const WordMapping& mapping,
                                    ReadStage& stage, Predictor& predictor) {
  constexpr u32 kWeights[] = {0, 2, 3, 4};
  RowLanes costs[] = {row_of(0), row_of(0), row_of(0), row_of(0)};
  rows.each_sample(sample_spacing(rows), [&](const PanelRow& place, u32 index) {
    const SampledRow row(rows, place, index, mapping, stage);
    Lanes beside = 0U;
    WL_UNROLL
    for (u32 k = 0; k < kRowRuns; ++k) {
      if (k == place.shape.runs) break;
      const Lanes left_over = row.left_over(k, predictor.order, predictor.above);
      WL_UNROLL
      for (u32 i = 0; i < 4; ++i) {
        costs[i].runs[k] =
            costs[i].runs[k] +
            cost_of(row.counts(k), left_over - weigh(beside, kWholeWeight - kWeights[i]));
      }
      beside = left_over;
    }
  });
  u32 total = 0;
  WL_UNROLL
  for (u32 k = 0; k < kRowRuns; ++k) {
    u32 best = ~0U;
    WL_UNROLL
    for (u32 i = 0; i < 4; ++i) {
      const u32 cost = sum_across(costs[i].runs[k]);
      if (cost < best) predictor.beside[k] = kWeights[i];
      best = lesser(best, cost);
    }
    total += best;
  }
  return total;
}

WL_DEVICE Choice choose_predictor(const PanelRows& rows, const WordMapping& mapping,
                                  ReadStage& stage) {
  // The first candidate wins a tie, as when the sample is constant and says nothing about the other
  // rows.
  constexpr u32 kCandidates = 8;
  constexpr u32 kOrders[kCandidates] = {1, 2, 1, 0, 0, 1, 1, 2};
  constexpr u32 kWeights[kCandidates] = {0, 0, 4, 0, 4, 2, 3, 4};
  Lanes costs[kCandidates] = {0U, 0U, 0U, 0U, 0U, 0U, 0U, 0U};
  u32 sampled = 0;
  rows.each_sample(sample_spacing(rows), [&](const PanelRow& place, u32 index) {
    const SampledRow row(rows, place, index, mapping, stage);
    WL_UNROLL
    for (u32 k = 0; k < kRowRuns; ++k) {
      if (k == place.shape.runs) break;
      sampled += place.shape.count(k);
      WL_UNROLL
      for (u32 i = 0; i < kCandidates; ++i) {
        costs[i] = costs[i] + cost_of(row.counts(k), row.left_over(k, kOrders[i], kWeights[i]));
      }
    }
  });
  Predictor predictor;
  u32 best = ~0U;
  WL_UNROLL
  for (u32 i = 0; i < kCandidates; ++i) {
    const u32 cost = sum_across(costs[i]);
    if (cost < best) predictor = {kOrders[i], kWeights[i]};
    best = lesser(best, cost);
  }
  if (!rows.is_flat()) best = choose_between_planes(rows, mapping, stage, predictor);
  predictor.spread = lesser(best / (8 * sampled), kMostSpread);
  return {predictor, scaled(best, rows.count(), sampled) / 64};
}

/// The median of the first `count` lanes, as signed numbers.
WL_DEVICE u32 median_of(const Lanes& values, u32 count) {
  constexpr u32 kSign = 1U << 31;
  const Lanes ordered = values ^ kSign;
  Lanes rank = 0U;
  for (u32 lane = 0; lane < count; ++lane)
    rank = rank + select(Lanes(lane_value(ordered, lane)) < ordered, 1U, 0U);
  return max_across(select((lane_index() < count) & (rank < count / 2 + 1), ordered, 0U)) ^ kSign;
}

}  // namespace widelane::WL_LEVEL
