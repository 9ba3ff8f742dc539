// What stands in for GPU work in a build without CUDA. A Scope refuses every device there, so it is
// never reached.
#pragma once

#include "widelane/error.hpp"

namespace widelane::gpu {

inline constexpr const char* kBuiltWithoutCuda =
    "this Widelane was built without CUDA. To use a GPU, build it again with `make install "
    "CUDA=ON`, or with the CMake option WIDELANE_CUDA=ON";

[[noreturn]] inline void refuse() { throw Error(kBuiltWithoutCuda); }

}  // namespace widelane::gpu
