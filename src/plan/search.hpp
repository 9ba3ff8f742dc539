#pragma once

#include <cstdint>

namespace widelane::planning {

/// The largest whole number up to `most` that passes, or 0. What passes comes before what fails.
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
