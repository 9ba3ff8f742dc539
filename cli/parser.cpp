#include "parser.hpp"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <iostream>

namespace widelane::cli {
namespace {

void add_parameter(CLI::App& app, const Parameter& parameter, Arguments& arguments) {
  const std::string& name = parameter.name;
  const bool positional = !name.starts_with('-');
  if (!positional && parameter.value.empty()) {
    app.add_flag_callback(
        name, [&arguments, name] { arguments.given.emplace(name, ""); }, parameter.help);
    return;
  }
  const auto keep = [&arguments, name,
                     passed_on = positional && parameter.many](const std::string& text) {
    if (text.empty() && !passed_on) throw UsageError(name + " is empty");
    arguments.given.emplace(name, text);
  };
  using Texts = std::vector<std::string>;
  const auto keep_all = [keep](const Texts& texts) { std::ranges::for_each(texts, keep); };
  CLI::Option* const option =
      parameter.many ? app.add_option_function<Texts>(name, keep_all, parameter.help)
                     : app.add_option_function<std::string>(name, keep, parameter.help);
  option->type_name(parameter.value)
      ->required(positional ? !parameter.optional : parameter.required);
}

void add_command(CLI::App& root, const Command& command, Arguments& arguments) {
  CLI::App& app = *root.add_subcommand(command.name, command.summary);
  for (const Parameter& parameter : command.parameters) add_parameter(app, parameter, arguments);
  for (const Command& inner : command.commands) add_command(app, inner, arguments);
  app.require_subcommand(0, 1);
  if (command.run) add_parameter(app, {"--json", "Print the result as one JSON object"}, arguments);
  std::string footer = "Examples:";
  for (const std::string& example : command.examples) footer += "\n  " + example;
  app.footer(footer);
}

void run_named(const CLI::App& app, std::span<const Command> commands, const Arguments& arguments) {
  const auto command = std::ranges::find_if(
      commands, [&](const Command& each) { return app.got_subcommand(each.name); });
  if (command == commands.end()) {
    std::cerr << app.help();
    throw UsageError("name a subcommand");
  }
  if (command->run) return command->run(arguments);
  run_named(*app.get_subcommand(command->name), command->commands, arguments);
}

/// Describes unexpected arguments without revealing a pool's password, which any stray word may be.
/// Only the first is named, and only if it has the form of an option or a subcommand.
std::string complaint_without_values(const std::vector<std::string>& unexpected) {
  std::string name = unexpected.front();
  if (name.starts_with("--")) {
    name = name.substr(0, name.find('='));
  } else if (name.starts_with('-')) {
    name = name.substr(0, 2);
  }
  if (name.find_first_not_of("-abcdefghijklmnopqrstuvwxyz") != std::string::npos)
    return "An argument was not expected";
  return "The following argument was not expected: " + name;
}

std::string complaint(const CLI::App& root, const CLI::ParseError& error,
                      std::span<const char* const> words) {
  const bool is_about_pools = std::ranges::any_of(words, [](std::string_view word) {
    return word == "store" || word.find("://") != std::string_view::npos;
  });
  const std::vector<std::string> unexpected = root.remaining(true);
  if (!is_about_pools || unexpected.empty()) return error.what();
  return complaint_without_values(unexpected);
}

}  // namespace

void dispatch(std::span<const Command> commands, int argc, const char* const* argv) {
  CLI::App root("Widelane compresses tensors, in files and on their way across PCIe.", "widelane");
  root.set_version_flag("--version", "widelane " WIDELANE_VERSION, "Print the version and exit");
  root.require_subcommand(0, 1);
  root.footer("Example:\n  " + commands.front().examples.front() +
              "\n\nExit status: 0 on success, 1 for bad data or failed I/O, 2 for bad usage.");
  Arguments arguments;
  for (const Command& command : commands) add_command(root, command, arguments);

  try {
    root.parse(argc, argv);
  } catch (const CLI::Success& request) {
    root.exit(request);
    return;
  } catch (const CLI::ParseError& error) {
    std::string words;
    for (auto named = root.get_subcommands(); !named.empty(); named = named[0]->get_subcommands()) {
      words += named[0]->get_name() + " ";
    }
    throw UsageError(complaint(root, error, {argv, argv + argc}) + "; see 'widelane " + words +
                     "--help'");
  }
  run_named(root, commands, arguments);
}

}  // namespace widelane::cli
