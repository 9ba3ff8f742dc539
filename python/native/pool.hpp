#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "widelane/pool.hpp"

namespace widelane::python {

/// A back end that forwards to the methods of a Python object, such as that of _mooncake.py. Any
/// thread may call or destroy it without holding the GIL.
std::unique_ptr<PoolBackend> pool_backend_of(nanobind::object object);

}  // namespace widelane::python
