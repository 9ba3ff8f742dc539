#include "files/piece.hpp"

#include <algorithm>
#include <cstdint>

#include "core/dtype.hpp"

namespace widelane::files {
namespace {

/// The codecs work on groups of up to 512 rows and blocks of 64 values; a cut should split neither.
std::int64_t round_step(std::int64_t step) {
  for (const std::int64_t unit : {512, 64}) {
    if (step >= unit) return step - step % unit;
  }
  return step;
}

template <std::size_t kWidth>
void reverse_each(std::span<std::byte> bytes) {
  for (std::size_t at = 0; at < bytes.size(); at += kWidth) {
    std::ranges::reverse(bytes.subspan(at).first<kWidth>());
  }
}

}  // namespace

void for_each_piece(const Shape& shape, bool fortran_order, std::size_t max_elements,
                    const std::function<void(const Shape&)>& visit) {
  if (std::ranges::count(shape, 0) > 0) return;
  Shape piece = shape;
  // Axes are counted from the one that varies fastest.
  const auto size = [&](std::size_t axis) -> std::int64_t& {
    return piece[fortran_order ? axis : piece.size() - 1 - axis];
  };

  // As many whole axes as fit, then part of the next, then one position of each of the rest.
  auto room = static_cast<std::int64_t>(max_elements);
  std::size_t cut = 0;
  for (; cut < piece.size() && size(cut) <= room; ++cut) room /= size(cut);
  if (cut == piece.size()) return visit(piece);

  std::int64_t repeats = 1;
  for (std::size_t axis = cut + 1; axis < piece.size(); ++axis) {
    repeats *= size(axis);
    size(axis) = 1;
  }
  const std::int64_t length = size(cut);
  const std::int64_t step = round_step(room);
  for (; repeats > 0; --repeats) {
    for (std::int64_t start = 0; start < length; start += step) {
      size(cut) = std::min(step, length - start);
      visit(piece);
    }
  }
}

TensorView view_of(std::span<std::byte> bytes, DType dtype, const Shape& shape,
                   bool fortran_order) {
  TensorView view{.data = bytes.data(), .dtype = dtype, .shape = shape};
  if (fortran_order) {
    std::int64_t stride = 1;
    for (const std::int64_t size : shape) {
      view.strides.push_back(stride);
      stride *= size;
    }
  }
  return view;
}

void swap_byte_order(std::span<std::byte> bytes, DType dtype) {
  const std::size_t width = traits_of(dtype).number_bytes;
  if (width == 2) reverse_each<2>(bytes);
  if (width == 4) reverse_each<4>(bytes);
  if (width == 8) reverse_each<8>(bytes);
}

}  // namespace widelane::files
