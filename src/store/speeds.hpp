#pragma once

#include <mutex>
#include <optional>
#include <utility>

#include "core/clock.hpp"

namespace widelane::storage {

/// An exponential moving average that expires `lifetime` seconds after its last observation.
/// Without expiry, a link that stalled once would never be tried again.
class MovingAverage {
 public:
  explicit MovingAverage(double lifetime) : lifetime_(lifetime) {}

  void observe(double value, double time = now()) {
    const std::scoped_lock lock(mutex_);
    value_ = time < expiry_ ? (value_ + value) / 2 : value;
    expiry_ = time + lifetime_;
    is_fresh_ = true;
  }

  /// Returns the average if there has been an observation since the last call.
  std::optional<double> take_if_fresh() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(is_fresh_, false) ? std::optional(value_) : std::nullopt;
  }

  [[nodiscard]] std::optional<double> get(double time = now()) const {
    const std::scoped_lock lock(mutex_);
    return time < expiry_ ? std::optional(value_) : std::nullopt;
  }

 private:
  double lifetime_;
  mutable std::mutex mutex_;
  double value_ = 0;
  double expiry_ = 0;
  bool is_fresh_ = false;
};

}  // namespace widelane::storage
