// The commands that need torch are carried out by the Python package.
#pragma once

#include <functional>
#include <string>

#include "command.hpp"
#include "widelane/plan.hpp"

namespace widelane::cli {

/// What the error says is needed, if Python cannot import a command's module.
struct PythonPackages {
  std::string names = "Widelane's Python package, torch and transformers";
  /// The argument of `pip install` that provides them.
  std::string requirement = "widelane[transformers]";
};

/// Replaces this process by Python, running `module`. It uses the interpreter that WIDELANE_PYTHON
/// names, or else the one beside this program, or else the one on PATH.
[[noreturn]] void hand_over(const std::string& module, const std::string& command,
                            const Arguments& arguments, const PythonPackages& needed = {});

/// Returns `ask(options)`. If the planner declines the model, Python fetches or measures it, and
/// the question is asked again with its description.
Answer with_any_model(PlanOptions options, const std::function<Answer(const PlanOptions&)>& ask);

}  // namespace widelane::cli
