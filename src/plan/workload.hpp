// What a step computes and holds, as its batch grows.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "plan/model.hpp"

namespace widelane::planning {

struct Workload {
  std::string name;
  /// A step's operators. They are the same ones, in the same order, for every batch size.
  std::function<Operators(double batch)> operators;
  double fixed_bytes = 0;
  double bytes_per_item = 0;
  /// The unit that throughput is counted in, and how many units one item of a batch has.
  std::string unit = "items";
  double units_per_item = 1;
};

/// "resnet50", "mlp", or "mlp:" and its widths. Activations are 16-bit.
std::optional<Workload> built_in(std::string_view name, double weight_bits);
/// Reads a workload from the JSON that the Python package's tracer writes.
Workload described(std::string_view json);
Workload prefill_of(const Model& model, double tokens);
Workload decode_of(const Model& model, double tokens);

}  // namespace widelane::planning
