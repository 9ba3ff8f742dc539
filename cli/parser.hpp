// Parses the command line and runs a command. CLI11 is slow to compile, so only parser.cpp includes
// it.
#pragma once

#include <span>

#include "command.hpp"

namespace widelane::cli {

/// Runs the command that was named, or prints the help or the version.
void dispatch(std::span<const Command> commands, int argc, const char* const* argv);

}  // namespace widelane::cli
