// A piece is a run of a tensor's bytes that is itself a tensor, and small enough to hold in memory.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "widelane/tensor.hpp"

namespace widelane::files {

/// Calls `visit` with the shape of each piece, in the order of the file. Pieces keep the tensor's
/// rank, and with it the meaning of its axes. An empty tensor has none.
void for_each_piece(const Shape& shape, bool fortran_order, std::size_t max_elements,
                    const std::function<void(const Shape&)>& visit);

/// Host bytes as a tensor whose first axis (Fortran order) or last axis varies fastest.
TensorView view_of(std::span<std::byte> bytes, DType dtype, const Shape& shape, bool fortran_order);

/// Turns big-endian values into little-endian ones, or back.
void swap_byte_order(std::span<std::byte> bytes, DType dtype);

}  // namespace widelane::files
