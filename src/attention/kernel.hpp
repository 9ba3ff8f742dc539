#pragma once

#include "attention/page.hpp"

// The entry point of cpu.cpp, which is compiled once for each CpuLevel.
namespace widelane {

using AttendPage = void(const attention::HeadPage& page, const float* queries,
                        attention::Partial& partial);

namespace baseline {
AttendPage attend_page;
}
namespace avx2 {
AttendPage attend_page;
}
namespace avx512 {
AttendPage attend_page;
}

}  // namespace widelane
