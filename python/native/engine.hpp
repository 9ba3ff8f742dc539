#pragma once

#include <nanobind/nanobind.h>

#include "store/engine.hpp"

namespace widelane::python {

/// An engine whose calls are the methods of a Python object, as _mooncake.py has them. Any thread
/// may call or destroy it, without the GIL.
std::unique_ptr<storage::Engine> engine_of(nanobind::object object);

}  // namespace widelane::python
