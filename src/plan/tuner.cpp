#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>
#include <vector>

#include "core/json.hpp"
#include "core/units.hpp"
#include "widelane/plan.hpp"

namespace widelane {
namespace {

constexpr std::size_t kMostSizes = 12;
constexpr std::size_t kStepsOnTrial = 3;
constexpr std::size_t kStepsOnWatch = 7;
// The search repeats even if the chosen size's time is steady, because another size may have become
// faster, or memory may have been freed.
constexpr std::int64_t kStepsBetweenSearches = 10'000;
constexpr double kSameSpeed = 0.98;
constexpr double kDrift = 1.2;
constexpr double kLeastGap = 1.12;
constexpr double kUnderLimit = 0.97;

double median_of(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// The spacing of batch sizes near `size`. Kernels work in tiles, so sizes have three significant
/// bits.
double unit_at(double size) { return std::max(std::exp2(std::floor(std::log2(size)) - 2), 1.0); }

std::int64_t rounded(double size) {
  return std::llround(std::round(size / unit_at(size)) * unit_at(size));
}

}  // namespace

struct BatchTuner::State {
  Limits limits;
  /// The largest size that may be tried. It is below any size that ran out of memory.
  std::int64_t ceiling;
  std::int64_t batch;
  std::map<std::int64_t, double> times{};
  std::vector<double> steps{};
  /// Whether this size has had its first step, which is not timed because it also compiles, plans
  /// and allocates.
  bool is_warm = false;
  bool is_settled = false;
  std::int64_t settled_steps = 0;

  [[nodiscard]] double speed(std::int64_t size) const {
    const double time = times.at(size);
    return time <= limits.seconds ? static_cast<double>(size) / time : 0;
  }

  /// The smallest tried size whose throughput is nearly the highest.
  [[nodiscard]] std::int64_t best() const {
    double fastest = 0;
    for (const auto& [size, time] : times) fastest = std::max(fastest, speed(size));
    return std::ranges::find_if(
               times, [&](const auto& each) { return speed(each.first) >= kSameSpeed * fastest; })
        ->first;
  }

  /// Estimates the size whose step is just under the latency limit, from the line through the times
  /// of `size` and its neighbour.
  [[nodiscard]] double at_limit(std::int64_t size) const {
    const auto own = times.find(size);
    auto other = std::next(own);
    if (other == times.end() && own != times.begin()) other = std::prev(own);
    const double proportional = own->second / static_cast<double>(size);
    double slope = proportional;
    if (other != times.end()) {
      slope = (other->second - own->second) / static_cast<double>(other->first - size);
    }
    return static_cast<double>(size) +
           (kUnderLimit * limits.seconds - own->second) / std::max(slope, proportional / 2);
  }

  [[nodiscard]] std::optional<std::int64_t> untried() const {
    const std::int64_t chosen = best();
    const auto size = static_cast<double>(chosen);
    if (speed(chosen) == 0) {
      if (chosen == 1) return {};
      return std::llround(
          std::max(size * kUnderLimit * limits.seconds / times.at(chosen) - 0.5, 1.0));
    }
    if (times.size() >= kMostSizes) return {};

    std::vector<std::int64_t> wanted;
    const auto want_up_to = [&](std::int64_t from, double target) {
      const double allowed = std::min(at_limit(from), static_cast<double>(ceiling));
      const double next = std::min(static_cast<double>(rounded(target)), std::floor(allowed));
      if (next > 1.03 * static_cast<double>(from)) wanted.push_back(std::llround(next));
    };
    // First search upwards, past one dip or plateau, and in longer strides while the gain is steep.
    const std::int64_t top = times.rbegin()->first;
    if (top < 4 * chosen && speed(top) > 0.8 * speed(chosen)) {
      const bool is_steep =
          times.size() > 1 && speed(top) > 1.7 * speed(std::next(times.rbegin())->first);
      const double stride = (is_steep ? 4 : 2) * static_cast<double>(top);
      // Running out of memory again is costly, so go only halfway to the size that did.
      const double halfway = static_cast<double>(top + ceiling) / 2;
      want_up_to(top, ceiling < limits.largest ? std::min(stride, halfway) : stride);
    }
    const auto own = times.find(chosen);
    if (own == times.begin() && chosen > 1) wanted.push_back(rounded(size / 2));
    // Then bisect the gaps on either side of the best size, the wider one first.
    const double above =
        std::next(own) == times.end() ? size : static_cast<double>(std::next(own)->first);
    const double below = own == times.begin() ? size : static_cast<double>(std::prev(own)->first);
    if (above > size && speed(std::llround(above)) == 0) want_up_to(chosen, above);
    const std::size_t gaps = wanted.size();
    if (above > kLeastGap * size) want_up_to(chosen, std::sqrt(size * above));
    if (size > kLeastGap * below) {
      const bool is_wider = size / below > above / size;
      wanted.insert(is_wider ? wanted.begin() + static_cast<std::ptrdiff_t>(gaps) : wanted.end(),
                    rounded(std::sqrt(size * below)));
    }
    for (const std::int64_t next : wanted) {
      if (!times.contains(next)) return next;
    }
    return {};
  }

  void propose(std::int64_t size, bool settles) {
    is_warm = is_warm && size == batch;
    batch = size;
    is_settled = settles;
    settled_steps = 0;
    steps.clear();
  }

  void go_on() {
    const auto next = untried();
    propose(next.value_or(best()), !next);
  }

  void watch() {
    ++settled_steps;
    if (steps.size() < kStepsOnWatch) return;
    const double now = median_of(steps);
    const double then = times.at(batch);
    steps.erase(steps.begin());
    const bool is_stale = settled_steps >= kStepsBetweenSearches;
    const bool has_passed_limit = now > limits.seconds && then <= limits.seconds;
    if (!is_stale && !has_passed_limit && now < kDrift * then && then < kDrift * now) return;
    if (is_stale) ceiling = limits.largest;
    times.clear();
    propose(batch, false);
  }
};

BatchTuner::BatchTuner(const Limits& limits) {
  if (limits.start < 1 || limits.largest < 1 || limits.largest > (std::int64_t{1} << 40)) {
    throw Error("a tuner's start and largest batch must be from 1 to 2^40");
  }
  if (std::isnan(limits.seconds) || limits.seconds <= 0)
    throw Error("a tuner's latency must be above 0");
  state_ = std::make_unique<State>(
      State{limits, limits.largest, std::min(limits.start, limits.largest)});
}

BatchTuner BatchTuner::from_roofline(const PlanOptions& options) {
  const Fields answer = Fields::parse(plan("batch", options).json, "plan batch");
  const std::int64_t best = answer.count("best_batch");
  Limits limits{.start = best - best % std::llround(unit_at(static_cast<double>(best)))};
  limits.largest = std::max(limits.largest, limits.start);
  if (options.contains("latency")) limits.seconds = parse_seconds(options.at("latency"));
  return BatchTuner(limits);
}

BatchTuner::BatchTuner(BatchTuner&&) noexcept = default;
BatchTuner& BatchTuner::operator=(BatchTuner&&) noexcept = default;
BatchTuner::~BatchTuner() = default;

std::int64_t BatchTuner::batch() const { return state_->batch; }
bool BatchTuner::is_settled() const { return state_->is_settled; }

void BatchTuner::observe(std::int64_t batch, double seconds) {
  if (!std::isfinite(seconds) || seconds <= 0) throw Error("a step's seconds must be above 0");
  State& state = *state_;
  if (batch != state.batch || !std::exchange(state.is_warm, true)) return;
  state.steps.push_back(seconds);
  if (state.is_settled) return state.watch();
  const bool is_far_too_slow = seconds > 1.5 * state.limits.seconds;
  if (state.steps.size() < kStepsOnTrial && !is_far_too_slow) return;
  state.times[batch] = median_of(state.steps);
  state.go_on();
}

void BatchTuner::out_of_memory(std::int64_t batch) {
  if (batch <= 1) throw Error("even a batch of 1 ran out of memory");
  State& state = *state_;
  state.ceiling = std::min(state.ceiling, batch - 1);
  // If a size that used to fit has failed, there is less memory now, and all timings are stale.
  if (state.times.lower_bound(batch) != state.times.end()) state.times.clear();
  if (state.times.empty()) return state.propose(std::min(batch / 2, state.batch), false);
  state.go_on();
}

}  // namespace widelane
