#include <array>
#include <exception>
#include <iostream>
#include <new>

#include "command.hpp"
#include "parser.hpp"
#include "signals.hpp"
#include "terminal.hpp"
#include "widelane/pool.hpp"

namespace widelane::cli {
namespace {

constexpr int kBadData = 1;
constexpr int kBadUsage = 2;

int fail(std::string_view message, int status) {
  die_if_signalled();
  std::cerr << "widelane: " << printable(hide_passwords(message)) << '\n';
  return status;
}

int run(int argc, const char* const* argv) {
  try {
    const std::array commands{
        pack_command(),      unpack_command(),   inspect_command(), bench_command(),
        calibrate_command(), evaluate_command(), pilot_command(),   probe_command(),
        plan_command(),      replay_command(),   store_command(),
    };
    dispatch(commands, argc, argv);
    if (!std::cout.flush()) throw Error("cannot write to standard output");
    return 0;
  } catch (const UsageError& error) {
    return fail(error.what(), kBadUsage);
  } catch (const std::bad_alloc&) {
    return fail("out of memory", kBadData);
  } catch (const std::exception& error) {
    return fail(error.what(), kBadData);
  }
}

}  // namespace
}  // namespace widelane::cli

int main(int argc, char** argv) { return widelane::cli::run(argc, argv); }
