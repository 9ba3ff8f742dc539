// Fetching a prefix's KV, recomputing it, or both at once: computing from the front while fetching
// from the back.
#pragma once

#include <algorithm>
#include <cstdint>

#include "plan/search.hpp"

namespace widelane::planning {

/// Doing both is chosen only if it takes this share of the time of the better one alone.
inline constexpr double kWorthBoth = 0.95;

struct FetchComputeSplit {
  /// The units at the front that are computed.
  std::int64_t computed;
  double seconds;
};

/// `compute(n)` is the time for the first n of `units`, and `fetch(n)` for the last n. Neither
/// falls as n grows.
template <class Compute, class Fetch>
FetchComputeSplit fastest_split(std::int64_t units, const Compute& compute, const Fetch& fetch) {
  const auto at = [&](std::int64_t n) {
    return FetchComputeSplit{n, std::max(compute(n), fetch(units - n))};
  };
  const std::int64_t low =
      largest_that(units, [&](std::int64_t n) { return compute(n) < fetch(units - n); });
  return std::ranges::min(at(low), at(std::min(low + 1, units)), {}, &FetchComputeSplit::seconds);
}

/// The same, unless that gains too little over computing none or all of them.
template <class Compute, class Fetch>
FetchComputeSplit decide(std::int64_t units, const Compute& compute, const Fetch& fetch) {
  const FetchComputeSplit alone =
      std::ranges::min(FetchComputeSplit{0, fetch(units)}, FetchComputeSplit{units, compute(units)},
                       {}, &FetchComputeSplit::seconds);
  const FetchComputeSplit both = fastest_split(units, compute, fetch);
  return both.seconds <= kWorthBoth * alone.seconds ? both : alone;
}

inline const char* name_of_decision(std::int64_t computed, std::int64_t units) {
  return computed == 0 ? "fetch" : computed == units ? "recompute" : "both";
}

}  // namespace widelane::planning
