#pragma once

#include <nanobind/nanobind.h>

namespace widelane::python {

void bind_files(nanobind::module_& module);

}  // namespace widelane::python
