#include "core/strided.hpp"

#include <algorithm>
#include <bit>

#include "core/dtype.hpp"
#include "core/threads.hpp"

namespace widelane {
namespace {

constexpr u64 kUnitsInATask = 32 << 10;
constexpr u64 kLeastUnitsInARun = 8;

StridedCopy plan_copy(const TensorView& view, std::byte* dense, bool to_dense) {
  StridedCopy copy{static_cast<std::byte*>(view.data), dense, to_dense, 1, 0, 1, {}, {}};
  const auto element = static_cast<std::int64_t>(size_of(view.dtype));
  const std::vector<std::int64_t> strides = strides_of(view);
  copy.sizes[0] = element;
  copy.strides[0] = 1;
  u64 alignment = 16 | (view.device.is_cuda() ? reinterpret_cast<std::uintptr_t>(view.data) : 0);
  for (std::size_t axis = view.shape.size(); axis-- > 0;) {
    if (view.shape[axis] == 1) continue;
    const std::int64_t stride = strides[axis] * element;
    const int last = copy.axes - 1;
    if (stride == copy.strides[last] * static_cast<std::int64_t>(copy.sizes[last])) {
      copy.sizes[last] *= view.shape[axis];
    } else {
      copy.sizes[copy.axes] = view.shape[axis];
      copy.strides[copy.axes++] = stride;
      alignment |= static_cast<u64>(stride);
    }
  }
  copy.unit = 1U << std::countr_zero(alignment | copy.sizes[0]);
  copy.units = size_of(view.dtype, view.shape) / copy.unit;
  copy.sizes[0] /= copy.unit;
  copy.strides[0] = copy.unit;
  if (copy.sizes[0] == 1 && copy.axes > 1) {
    std::shift_left(copy.sizes, copy.sizes + copy.axes, 1);
    std::shift_left(copy.strides, copy.strides + copy.axes, 1);
    --copy.axes;
  }
  return copy;
}

template <class Unit>
void copy_range(const StridedCopy& copy, u64 index, u64 end) {
  while (index < end) {
    const u64 run_end = std::min(end, index + copy.sizes[0] - index % copy.sizes[0]);
    if (copy.strides[0] == sizeof(Unit) && copy.sizes[0] >= kLeastUnitsInARun) {
      std::byte* there = copy.strided + copy.offset_of(index);
      std::byte* here = copy.dense + index * sizeof(Unit);
      std::memcpy(copy.to_dense ? here : there, copy.to_dense ? there : here,
                  (run_end - index) * sizeof(Unit));
      index = run_end;
      continue;
    }
    for (auto offset = copy.offset_of(index); index < run_end; ++index, offset += copy.strides[0]) {
      copy.copy_unit<Unit>(index, offset);
    }
  }
}

void run_copy(const TensorView& view, std::byte* dense, bool to_dense, Stream stream) {
  if (size_of(view.dtype, view.shape) == 0) return;
  const StridedCopy copy = plan_copy(view, dense, to_dense);
  if (view.device.is_cuda()) return launch_strided_copy(copy, stream);
  parallel_for(ceil_div(copy.units, kUnitsInATask), copy.units * copy.unit, [&](std::size_t task) {
    const u64 first = task * kUnitsInATask;
    with_unit(copy.unit, [&]<class Unit>(Unit) {
      copy_range<Unit>(copy, first, std::min(copy.units, first + kUnitsInATask));
    });
  });
}

}  // namespace

std::size_t validate_source(const TensorView& view) {
  const std::size_t bytes = size_of(view.dtype, view.shape);
  if (!view.strides.empty() && view.strides.size() != view.shape.size()) {
    throw Error(describe(view.dtype, view.shape) + " was given " +
                std::to_string(view.strides.size()) + " strides");
  }
  if (bytes > 0 && view.data == nullptr) {
    throw Error(describe(view.dtype, view.shape) + " was given a null pointer");
  }
  return bytes;
}

std::size_t validate_target(const TensorView& view) {
  const std::size_t bytes = validate_source(view);
  for (std::size_t axis = 0; bytes > 0 && axis < view.strides.size(); ++axis) {
    if (view.strides[axis] == 0 && view.shape[axis] > 1) {
      throw Error("cannot write into an expanded tensor: axis " + std::to_string(axis) +
                  " has a stride of 0");
    }
  }
  return bytes;
}

Shape strides_of(const TensorView& view) {
  if (!view.strides.empty()) return view.strides;
  Shape strides(view.shape.size(), 1);
  for (std::size_t axis = strides.size(); axis-- > 1;) {
    strides[axis - 1] = strides[axis] * view.shape[axis];
  }
  return strides;
}

bool has_dense_strides(const TensorView& view) {
  std::int64_t expected = 1;
  for (std::size_t axis = view.strides.size(); axis-- > 0;) {
    if (view.shape[axis] != 1 && view.strides[axis] != expected) return false;
    expected *= view.shape[axis];
  }
  return true;
}

bool is_dense(const TensorView& view) {
  if (std::ranges::find(view.shape, 0) != view.shape.end()) return true;
  if (view.device.is_cuda() &&
      reinterpret_cast<std::uintptr_t>(view.data) % traits_of(view.dtype).number_bytes != 0) {
    return false;
  }
  return has_dense_strides(view);
}

TensorView with_axis_last(const TensorView& view, std::size_t axis) {
  TensorView moved = view;
  if (axis + 1 >= view.shape.size()) return moved;
  moved.strides = strides_of(view);
  for (auto* values : {&moved.shape, &moved.strides}) {
    const auto first = values->begin() + static_cast<std::ptrdiff_t>(axis);
    std::rotate(first, first + 1, values->end());
  }
  return moved;
}

void gather(const TensorView& view, std::byte* dense, Stream stream) {
  run_copy(view, dense, true, stream);
}

void scatter(const std::byte* dense, const TensorView& view, Stream stream) {
  run_copy(view, const_cast<std::byte*>(dense), false, stream);
}

}  // namespace widelane
