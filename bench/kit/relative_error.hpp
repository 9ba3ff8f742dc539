#pragma once

#include <cmath>

#include "kit/sample.hpp"
#include "kit/value.hpp"

namespace widelane::bench {

/// The relative RMS error of restored values, over those whose originals are finite.
class RelativeError {
 public:
  /// Adds a tensor, whose dtype must be one that a lossy codec takes.
  void add(const Sample& original, std::span<const std::byte> restored);
  [[nodiscard]] double value() const;
  /// The largest absolute error.
  [[nodiscard]] long double largest() const { return largest_; }

 private:
  long double error_ = 0;
  long double energy_ = 0;
  long double largest_ = 0;
};

inline void RelativeError::add(const Sample& original, std::span<const std::byte> restored) {
  const std::size_t size = size_of(original.dtype);
  for (std::size_t at = 0; at < restored.size(); at += size) {
    const long double value = value_of(original.dtype, &original.bytes[at]);
    if (!std::isfinite(value)) continue;
    const long double difference = value_of(original.dtype, &restored[at]) - value;
    error_ += difference * difference;
    energy_ += value * value;
    if (!(std::abs(difference) <= largest_)) largest_ = std::abs(difference);
  }
}

inline double RelativeError::value() const {
  return error_ == 0 ? 0 : static_cast<double>(std::sqrt(error_ / energy_));
}

inline RelativeError error_of(const Sample& original, std::span<const std::byte> restored) {
  RelativeError error;
  error.add(original, restored);
  return error;
}

}  // namespace widelane::bench
