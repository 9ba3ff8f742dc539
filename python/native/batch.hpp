// The calls of widelane/batch.hpp, which only queue work on a stream.
#pragma once

#include <nanobind/nanobind.h>

namespace widelane::python {

void bind_batch(nanobind::module_& module);

}  // namespace widelane::python
