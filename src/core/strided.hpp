// Copying between a view with any strides and dense memory, which is all that the codecs read.
#pragma once

#include <cstddef>

#include "core/portable.hpp"
#include "widelane/buffer.hpp"
#include "widelane/tensor.hpp"

namespace widelane {

/// Refuses a view whose shape, strides or pointer cannot be used. Returns its dense size.
std::size_t validate_source(const TensorView& view);
/// Also refuses a view that repeats its elements.
std::size_t validate_target(const TensorView& view);

/// The view's strides, or those of a row-major array if it has none.
Shape strides_of(const TensorView& view);
/// Whether code on the view's device can read it in place as a row-major array.
bool is_dense(const TensorView& view);
/// The same elements with `axis` moved to the end.
TensorView with_axis_last(const TensorView& view, std::size_t axis);

/// These copy a view to dense memory and back, on the view's device, which must be current. On a
/// GPU, `dense` must be aligned to 16 bytes.
void gather(const TensorView& view, std::byte* dense, Stream stream);
void scatter(const std::byte* dense, const TensorView& view, Stream stream);

/// A strided copy with its contiguous axes merged. It moves units, which are the widest accesses
/// that the view's alignment allows.
struct StridedCopy {
  // Enough for every axis longer than one that kMaxElements allows, plus one for the bytes of an
  // element.
  static constexpr int kMaxAxes = 42;

  std::byte* strided;
  std::byte* dense;
  bool to_dense;
  u32 unit;
  u64 units;
  int axes;
  u64 sizes[kMaxAxes];  ///< Innermost first.
  std::int64_t strides[kMaxAxes];

  [[nodiscard]] WL_INLINE std::int64_t offset_of(u64 index) const {
    std::int64_t offset = 0;
    for (int axis = 0; axis + 1 < axes; ++axis) {
      const u64 outer = index / sizes[axis];
      offset += static_cast<std::int64_t>(index - outer * sizes[axis]) * strides[axis];
      index = outer;
    }
    return offset + static_cast<std::int64_t>(index) * strides[axes - 1];
  }

  template <class Unit>
  WL_INLINE void copy_unit(u64 index, std::int64_t offset) const {
    std::byte* there = strided + offset;
    std::byte* here = dense + index * sizeof(Unit);
    store(to_dense ? here : there, load<Unit>(to_dense ? there : here));
  }
};

/// Calls `use` with a value of the type that is `bytes` wide.
template <class Use>
void with_unit(u32 bytes, Use use) {
  if (bytes == 16) return use(Quad{});
  if (bytes == 8) return use(u64{});
  if (bytes == 4) return use(u32{});
  if (bytes == 2) return use(u16{});
  return use(u8{});
}

void launch_strided_copy(const StridedCopy& copy, Stream stream);

}  // namespace widelane
