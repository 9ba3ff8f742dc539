// Arrays of other frameworks, in and out.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <utility>

#include "view.hpp"

namespace widelane::python {

/// Consumes what `__dlpack__` returned.
View view_capsule(nanobind::handle capsule, Device device);

/// A new dense array with `__dlpack__`, and its address. On a GPU, it is ready for use on the
/// default stream.
std::pair<nanobind::object, std::uintptr_t> empty_array(DType dtype, const Shape& shape,
                                                        Device device);

/// An array of bytes in memory from allocate_pinned().
nanobind::object pinned_bytes(std::size_t bytes, Device device);

}  // namespace widelane::python
