#pragma once

#include <nanobind/nanobind.h>

namespace widelane::python {

/// Frames, transfers, and the memory that they use.
void bind_link(nanobind::module_& module);

}  // namespace widelane::python
