#pragma once

#include <cstdint>

namespace widelane::planning {

/// Binary search for the largest whole number up to `most` that passes, or 0 if none does. All
/// numbers that pass must be below all that fail.
template <class Number, class Test>
Number largest_that(Number most, const Test& passes) {
  std::int64_t low = 0;
  for (auto high = static_cast<std::int64_t>(most) + 1; high - low > 1;) {
    const std::int64_t middle = low + (high - low) / 2;
    if (passes(static_cast<Number>(middle))) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return static_cast<Number>(low);
}

}  // namespace widelane::planning
