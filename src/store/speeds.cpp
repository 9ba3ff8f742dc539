#include "store/speeds.hpp"

#include <cmath>

#include "widelane/store.hpp"

namespace widelane {

struct PrefillSpeed::State {
  double seconds_a_token;
  double doubling_tokens;
  /// The ratio of the observed time to the guessed time.
  storage::MovingAverage scale{600};

  [[nodiscard]] double guess(TokenRange range) const {
    const auto middle = static_cast<double>(range.first + range.last) / 2;
    return seconds_a_token * static_cast<double>(range.size()) * (1 + middle / doubling_tokens);
  }
};

PrefillSpeed::PrefillSpeed(double seconds_a_token, double doubling_tokens)
    : state_(std::make_shared<State>(seconds_a_token, doubling_tokens)) {
  if (!std::isfinite(seconds_a_token) || seconds_a_token <= 0 || std::isnan(doubling_tokens) ||
      doubling_tokens <= 0) {
    throw Error("a prefill's seconds and doubling tokens must be above 0");
  }
}

double PrefillSpeed::seconds(TokenRange range) const {
  return state_->guess(range) * state_->scale.get().value_or(1);
}

bool PrefillSpeed::is_measured() const { return state_->scale.get().has_value(); }

void PrefillSpeed::observe(TokenRange range, double seconds) {
  if (range.size() > 0 && std::isfinite(seconds) && seconds > 0)
    state_->scale.observe(seconds / state_->guess(range));
}

}  // namespace widelane
