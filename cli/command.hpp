// A subcommand is a description and a function. It needs a file of its own, its function declared
// at the end of this one, and a place in the list in main.cpp.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "format/errors.hpp"

namespace widelane::cli {

/// A UsageError ends the program with exit status 2, and any other exception with 1.
using files::UsageError;

struct Parameter {
  /// "IN" is positional, and "--codec" is an option.
  std::string name;
  std::string help;
  /// What the help calls an option's value. An option without one is a flag.
  std::string value{};
  /// Lets a positional parameter be left out.
  bool optional = false;
  /// Makes an option compulsory.
  bool required = false;
  /// Lets an option take several values, and be repeated.
  bool many = false;
};

/// What was typed, by parameter name.
struct Arguments {
  std::multimap<std::string, std::string> given;

  [[nodiscard]] bool has(const std::string& name) const { return given.contains(name); }
  [[nodiscard]] std::string text(const std::string& name, const std::string& fallback = "") const;
  [[nodiscard]] std::vector<std::string> all(const std::string& name) const;
  /// Throws a UsageError unless the value is absent, or a whole number in the range.
  [[nodiscard]] std::optional<int> integer(const std::string& name, int lowest, int highest) const;
};

struct Command {
  std::string name;
  std::string summary;
  /// Command lines for the help.
  std::vector<std::string> examples;
  /// Every command takes --help and --json besides.
  std::vector<Parameter> parameters;
  std::function<void(const Arguments&)> run;
  /// Subcommands. A command that has any only groups them, and does not run itself.
  std::vector<Command> commands{};
};

/// Calls one of the library's parsers on an argument, and turns its Error into a UsageError.
template <class Parse>
auto as_usage(Parse&& parse) {
  try {
    return parse();
  } catch (const Error& error) {
    throw UsageError(error.what());
  }
}

/// The --threads option, and the function that applies it.
Parameter threads_parameter();
void apply_threads(const Arguments& arguments);

/// The --plot option's value, if any. Throws a UsageError if it names one of the inputs, or a file
/// that is not a picture.
std::string plot_path(const Arguments& arguments);

Command pack_command();
Command unpack_command();
Command inspect_command();
Command bench_command();
Command calibrate_command();
Command evaluate_command();
Command pilot_command();
Command probe_command();
Command plan_command();
Command replay_command();
Command store_command();

}  // namespace widelane::cli
