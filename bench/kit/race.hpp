// Times several alternatives in turn, so that other load on the machine affects all of them alike.
#pragma once

#include <functional>
#include <vector>

namespace widelane::bench {

struct Runner {
  /// Spoils the last result, so that a run which does nothing cannot pass.
  std::function<void()> prepare;
  /// Only this is timed, by the host's clock. It returns when its work is complete.
  std::function<void()> run;
  /// Throws if the result is wrong.
  std::function<void()> check;
};

/// Each runner's median seconds, after a round to warm up. Small sizes get more rounds.
std::vector<double> race(const std::vector<Runner>& runners, std::size_t bytes);

}  // namespace widelane::bench
