#include "kit/race.hpp"

#include <algorithm>
#include <chrono>

namespace widelane::bench {

std::vector<double> race(const std::vector<Runner>& runners, std::size_t bytes) {
  constexpr std::size_t kWarmUps = 1;
  const std::size_t rounds = std::clamp<std::size_t>((std::size_t{256} << 20) / bytes, 15, 201);
  constexpr std::size_t kLeastRounds = 3;
  constexpr double kSlowSeconds = 0.25;
  bool is_slow = false;
  std::vector<std::vector<double>> times(runners.size());
  for (std::size_t round = 0; round < kWarmUps + (is_slow ? kLeastRounds : rounds); ++round) {
    for (std::size_t i = 0; i < runners.size(); ++i) {
      runners[i].run();  // The last check has pushed this code out of the caches.
      runners[i].prepare();
      const auto start = std::chrono::steady_clock::now();
      runners[i].run();
      const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
      runners[i].check();
      is_slow = is_slow || taken.count() > kSlowSeconds;
      if (round >= kWarmUps) times[i].push_back(taken.count());
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& own : times) {
    std::ranges::sort(own);
    medians.push_back(own[own.size() / 2]);
  }
  return medians;
}

}  // namespace widelane::bench
