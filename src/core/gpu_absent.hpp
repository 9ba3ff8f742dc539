// What stands in for GPU work in a build without CUDA. A Scope refuses every device there, so it is
// never reached.
#pragma once

#include "widelane/error.hpp"

namespace widelane::gpu {

[[noreturn]] inline void refuse() { throw Error("this Widelane was built without CUDA"); }

}  // namespace widelane::gpu
