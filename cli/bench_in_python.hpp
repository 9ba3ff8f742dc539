// The modes of `widelane bench` that the Python package carries out. Each checks its arguments, and
// then replaces this process.
#pragma once

#include "command.hpp"

namespace widelane::cli {

/// --collectives. Its peer is NCCL, which comes with torch.
[[noreturn]] void compare_collectives(Arguments arguments);

/// --report. Python runs the checks in child processes, some of which are this program.
[[noreturn]] void write_hardware_report(Arguments arguments);

}  // namespace widelane::cli
