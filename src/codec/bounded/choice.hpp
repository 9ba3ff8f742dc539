// The encoder's choice of a predictor, from a sample of a tile's rows. Costs are integers, so that
// every machine chooses alike.
#pragma once

#include "codec/bounded/words.hpp"

namespace widelane::WL_LEVEL {

/// One row in this many is sampled. It is odd, so as not to keep step with the data.
WL_DEVICE u32 sample_spacing(const PanelRows& rows) { return rows.rows() / 16 | 1; }

/// In eighths of a bit: nothing for 0, 3 bits for 1 and -1, and one more for each doubling.
WL_DEVICE Lanes cost_of(const Mask& present, const Lanes& residual) {
  constexpr u32 kFree = (127 - 3) * 8;
  return select(present, greatest((float_bits(residual) << 1) >> 21, kFree) - kFree, 0U);
}

struct Choice {
  Predictor predictor;
  u32 bytes;  ///< An estimate for the whole tile.
};

/// A row of the sample with the one above it.
struct SampledRow {
  PanelRow place;
  RowLanes words;
  RowLanes above = row_of(0);

  template <class Read>
  WL_DEVICE SampledRow(const PanelRows& rows, const Panel& panel, u32 index, const Read& read)
      : place(rows.row(panel, index)) {
    read(place, words);
    if (index > 0) read(rows.row(panel, index - 1), above);
  }

  [[nodiscard]] WL_DEVICE Lanes left_over(const Joints& joints, u32 k, u32 order,
                                          u32 weight) const {
    // In a series this lacks the row before `above`, which misjudges one lane or two.
    const Lanes upper = differences(above.runs[k], joints.before(above, row_of(0), k), order);
    return differences(words.runs[k], joints.before(words, above, k), order) -
           weigh(upper, joints.above_weight(order, weight, k));
  }
};

/// Sets the weights between planes, and returns the sample's cost with them.
template <class Read>
WL_DEVICE u32 choose_between_planes(const PanelRows& rows, const Read& read, Predictor& predictor) {
  constexpr u32 kWeights[] = {0, 2, 3, 4};
  const Joints joints(rows);
  RowLanes costs[] = {row_of(0), row_of(0), row_of(0), row_of(0)};
  rows.each_sample(sample_spacing(rows), [&](const Panel& panel, u32 index) {
    const SampledRow row(rows, panel, index, read);
    Lanes beside = 0U;
    WL_UNROLL
    for (u32 k = 0; k < kRowRuns; ++k) {
      const Lanes left_over = row.left_over(joints, k, predictor.order, predictor.above);
      WL_UNROLL
      for (u32 i = 0; i < 4; ++i) {
        costs[i].runs[k] = costs[i].runs[k] +
                           cost_of(row.place.present(k), left_over - weigh(beside, kWeights[i]));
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

template <class Read>
WL_STAGE Choice choose_predictor(const PanelRows& rows, const Read& read) {
  // The first wins a tie, as when the sample is flat and the rest may be anything.
  constexpr u32 kCandidates = 8;
  constexpr u32 kOrders[kCandidates] = {1, 1, 0, 0, 1, 1, 2, 2};
  constexpr u32 kWeights[kCandidates] = {0, 4, 0, 4, 2, 3, 0, 4};
  const Joints joints(rows);
  Lanes costs[kCandidates] = {0U, 0U, 0U, 0U, 0U, 0U, 0U, 0U};
  u32 sampled = 0;
  rows.each_sample(sample_spacing(rows), [&](const Panel& panel, u32 index) {
    const SampledRow row(rows, panel, index, read);
    WL_UNROLL
    for (u32 k = 0; k < kRowRuns; ++k) {
      if (row.place.counts[k] == 0) break;
      sampled += row.place.counts[k];
      WL_UNROLL
      for (u32 i = 0; i < kCandidates; ++i) {
        costs[i] = costs[i] +
                   cost_of(row.place.present(k), row.left_over(joints, k, kOrders[i], kWeights[i]));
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
  if (!rows.is_flat()) best = choose_between_planes(rows, read, predictor);
  predictor.spread = lesser(best / (8 * sampled), kMostSpread);
  return {predictor, static_cast<u32>(u64{best} * rows.count() / (64 * sampled))};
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
