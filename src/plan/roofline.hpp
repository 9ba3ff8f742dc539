// How long an operator takes on a processor.
#pragma once

#include <limits>
#include <span>
#include <string>
#include <vector>

namespace widelane::planning {

struct Operator {
  std::string name;
  /// How often it runs in a step. Its FLOPs and bytes are those of one run.
  double count = 1;
  double flops = 0;
  double bytes = 0;
};

using Operators = std::vector<Operator>;

struct Timing {
  double flops;
  double bytes;
  double seconds;
};

struct Roofline {
  double flops_per_second = 0;
  double bytes_per_second = 0;
  double launch_seconds = 0;
  /// The times of computing and of memory combine as this norm: 1 adds them, and a datasheet's
  /// infinity takes the longer.
  double sharpness = std::numeric_limits<double>::infinity();

  /// The one with the least relative error on four or more timings.
  static Roofline fit(std::span<const Timing> timings);

  [[nodiscard]] double ridge() const { return flops_per_second / bytes_per_second; }
  [[nodiscard]] double seconds(double flops, double bytes) const;
  [[nodiscard]] double seconds(const Operators& operators) const;
  /// So many processors that share each operator evenly.
  [[nodiscard]] Roofline times(double count) const {
    return {flops_per_second * count, bytes_per_second * count, launch_seconds, sharpness};
  }
};

double flops_of(const Operators& operators);

/// [rows, depth] by [depth, columns], with nothing in a cache.
inline Timing product(double rows, double columns, double depth, double value_bytes = 2) {
  return {2 * rows * columns * depth,
          value_bytes * (rows * depth + depth * columns + rows * columns), 0};
}

}  // namespace widelane::planning
