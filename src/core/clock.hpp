#pragma once

#include <chrono>

namespace widelane {

using Seconds = std::chrono::duration<double>;

inline double now() { return Seconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

}  // namespace widelane
