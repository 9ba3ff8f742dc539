#pragma once

#include "attention/page.hpp"

// cpu.cpp, as it is built for each CpuLevel.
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
