#pragma once

#include <nanobind/nanobind.h>

namespace widelane::python {

void bind_attention(nanobind::module_& module);

}  // namespace widelane::python
