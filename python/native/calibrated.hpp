// Profiles and calibrated frames.
#pragma once

#include <nanobind/nanobind.h>

namespace widelane::python {

void bind_calibrated(nanobind::module_& module);

}  // namespace widelane::python
