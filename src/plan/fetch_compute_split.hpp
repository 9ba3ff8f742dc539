// Fetching a prefix's KV, recomputing it, or both at once: computing from the front while fetching
// from the back.
#pragma once

#include <algorithm>
#include <cstdint>

#include "plan/search.hpp"

namespace widelane::planning {

/// Doing both is chosen only if it takes at most this fraction of the time of the better one alone.
inline constexpr double kWorthBoth = 0.95;

struct FetchComputeSplit {
  /// How many units, from the front of the prefix, are computed. The rest are fetched.
  std::int64_t computed;
  double seconds;
};

/// The split that finishes soonest, found by binary search. `compute(n)` is the time to compute the
/// first n of `units`, and `fetch(n)` the time to fetch the last n. Neither may fall as n grows.
template <class Compute, class Fetch>
FetchComputeSplit fastest_split(std::int64_t units, const Compute& compute, const Fetch& fetch) {
  const auto at = [&](std::int64_t n) {
    return FetchComputeSplit{n, std::max(compute(n), fetch(units - n))};
  };
  const std::int64_t low =
      largest_that(units, [&](std::int64_t n) { return compute(n) < fetch(units - n); });
  return std::ranges::min(at(low), at(std::min(low + 1, units)), {}, &FetchComputeSplit::seconds);
}

/// fastest_split(), unless that gains too little over only fetching or only computing.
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
