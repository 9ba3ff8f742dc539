#pragma once

#include <cstdio>
#include <exception>
#include <string>
#include <vector>

namespace widelane::bench {

/// A benchmark's main(): calls `run` with the arguments, and reports what it throws.
inline int run_program(int argc, char** argv, void (*run)(const std::vector<std::string>&)) {
  try {
    run({argv + 1, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}

}  // namespace widelane::bench
