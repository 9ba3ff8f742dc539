// A Python array's memory, as the library takes it.
#pragma once

#include <nanobind/nanobind.h>

#include "widelane/tensor.hpp"

namespace widelane::python {

struct View {
  TensorView tensor;
  /// Keeps the memory alive.
  nanobind::object owner;
  bool writable = true;
};

}  // namespace widelane::python
