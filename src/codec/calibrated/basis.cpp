#include "codec/calibrated/basis.hpp"

#include <algorithm>

#include "codec/calibrated/section.hpp"
#include "codec/fixed/arithmetic.hpp"
#include "core/threads.hpp"

namespace widelane::calibrated {
namespace {

using Half = fixed::Float16;

std::vector<std::int16_t> decompressed(const Frame& frame) {
  const FrameInfo& info = frame.info();
  std::vector<std::int16_t> values(info.shape[0] * info.shape[1]);
  const TensorView view{values.data(), info.dtype, info.shape};
  const std::span bytes(frame.data(), frame.size());
  Status status = Status::kOk;
  decode_into({&bytes, 1}, info.codec, {&view, 1}, &status, {});
  check(status);
  return values;
}

/// Joins the three parts of a basis of version 2 into the one matrix that version 1 stores.
std::vector<u16> joined(const ProfileGroup& group, const Frame& frame, u64 features) {
  const u64 values = group.values();
  const u64 columns = values + features;
  std::vector<u16> basis((features + group.components()) * columns);
  for (u64 f = 0; f < features; ++f) {
    std::ranges::copy(group.prediction.subspan(f * values, values), &basis[f * columns]);
  }
  const std::vector<std::int16_t> directions = decompressed(frame);
  parallel_for(group.components(), basis.size() * sizeof(u16), [&](u32 k) {
    u16* rest =
        std::ranges::transform(std::span(directions).subspan(k * values, values),
                               &basis[(features + k) * columns],
                               [&](std::int16_t value) {
                                 return Half::narrow(static_cast<float>(value) * group.unit);
                               })
            .out;
    std::ranges::copy(group.corrections.subspan(k * features, features), rest);
  });
  return basis;
}

}  // namespace

std::vector<u16> expand_basis(const ProfileGroup& group, u32 features, u32 rank) {
  const std::vector<u16> own =
      group.directions ? joined(group, *group.directions, features) : std::vector<u16>();
  const std::span<const u16> basis = group.directions ? own : group.basis;
  const u64 columns = group.values() + features;
  const auto components = basis.subspan(features * columns);

  std::vector<u16> expanded((features + kSketch + rank) * columns);
  u16* sketch = std::ranges::copy(basis.first(features * columns), expanded.data()).out;
  std::ranges::copy(components.first(rank * columns), sketch + kSketch * columns);
  parallel_for(kSketch, components.size_bytes(), [&](u32 sum) {
    std::vector<float> row(columns);
    for (u32 k = kSketch + sum; k < group.components(); k += kSketch) {
      const float sign = (sketch_signs(k) >> k % kWideRun & 1) != 0 ? -1 : 1;
      for (u64 i = 0; i < columns; ++i) row[i] += sign * Half::widen(components[k * columns + i]);
    }
    std::ranges::transform(row, sketch + sum * columns,
                           [](float value) { return fixed::saturate<Half>(value); });
  });
  return expanded;
}

}  // namespace widelane::calibrated
