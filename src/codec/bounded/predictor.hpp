// Prediction along a panel's three axes, on the 32-bit words of levels. It takes differences along
// the row. From those it subtracts a fraction of the differences in the row above, and then a
// fraction of the residuals in the previous plane. A decoder undoes the first step with a prefix
// sum, so it restores a whole run in parallel.
#pragma once

#include "codec/bounded/rows.hpp"

namespace widelane::WL_LEVEL {

/// Weights are in quarters.
inline constexpr u32 kWholeWeight = 4;

struct Predictor {
  u32 order = 0;  ///< How many times differences are taken along the row: 0 to 2.
  u32 above = 0;
  u32 beside[kRowRuns] = {};  ///< For each run, the weight of the run in the previous plane.
  /// The bit length of a typical residual. The contexts assume it for the rows above a panel.
  u32 spread = 0;

  [[nodiscard]] WL_DEVICE u16 packed() const {
    return static_cast<u16>(order | above << 2 | beside[1] << 5 | beside[2] << 8 | beside[3] << 11);
  }
  WL_DEVICE static Predictor of(u32 packed, u32 spread) {
    return {packed & 3,
            packed >> 2 & 7,
            {0, packed >> 5 & 7, packed >> 8 & 7, packed >> 11 & 7},
            spread};
  }
};

/// Multiplies `value` by a weight that is `shortfall` quarters less than 1. Written this way, a
/// weight of 1 is exact even where the arithmetic wraps.
WL_DEVICE Lanes weigh(const Lanes& value, const Lanes& shortfall) {
  return value - shift_signed(value * shortfall + 1U, 2);
}

/// Says which numbers lie to the left of a run's first lane.
struct Adjacency {
  bool is_flat;
  bool is_series;

  [[nodiscard]] WL_DEVICE bool continues(u32 k) const { return is_series || (is_flat && k > 0); }

  /// The run that run `k` of `row` continues, or zeros.
  [[nodiscard]] WL_DEVICE Lanes before(const RowLanes& row, const RowLanes& above, u32 k) const {
    if (is_flat && k > 0) return row.runs[(k + kRowRuns - 1) % kRowRuns];
    if (!is_series) return 0U;
    return is_flat ? above.runs[kRowRuns - 1] : above.runs[k];
  }

  /// The shortfall, for weigh(), of the weight of the row above. Lanes with no left neighbours give
  /// that row the full weight.
  [[nodiscard]] WL_DEVICE Lanes above_shortfall(u32 order, u32 weight, u32 k) const {
    return select(lane_index() < (continues(k) ? 0 : order), 0U, kWholeWeight - weight);
  }
};

WL_DEVICE Lanes differences(const Lanes& run, const Lanes& before, u32 order) {
  if (order == 0) return run;
  const Lanes left = shift_lanes<1>(run, before);
  return order == 1 ? run - left : run - left - left + shift_lanes<2>(run, before);
}

/// Undoes differences() on each run of a row. `words` holds the row above on entry, and this row on
/// return.
WL_DEVICE void sum_row(RowLanes row, const Adjacency& adjacency, u32 runs, u32 order,
                       RowLanes& words) {
  WL_UNROLL
  for (u32 pass = 0; pass < 2; ++pass) {
    if (pass == order) break;
    WL_UNROLL
    for (u32 k = 0; k < kRowRuns; ++k) {
      if (k < runs) row.runs[k] = running_sum(row.runs[k]);
    }
  }
  WL_UNROLL
  for (u32 k = 0; k < kRowRuns; ++k) {
    if (k == runs) break;
    if (order > 0 && adjacency.continues(k)) {
      // The prefix sums started from zero, so add the extrapolation of the preceding one or two
      // words.
      const Lanes before = adjacency.before(words, words, k);
      const u32 last = lane_value(before, kLanes - 1);
      const u32 slope = order == 2 ? last - lane_value(before, kLanes - 2) : 0;
      row.runs[k] = row.runs[k] + last + (lane_index() + 1U) * slope;
    }
    words.runs[k] = row.runs[k];
  }
}

}  // namespace widelane::WL_LEVEL
