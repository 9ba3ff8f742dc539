// Which existing files an output may replace. A shell pattern that matches two files makes the
// second one the output, so a name alone does not show that the user wants to lose a file.
#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>

namespace widelane::files {

/// Lets an output replace only an empty file, or a writable file of its own kind.
struct OverwriteRule {
  /// What is being written, for a message: "a pack".
  std::string kind{};
  /// Tells whether a regular file is of that kind. An Error counts as no.
  std::function<bool(const std::filesystem::path&)> is_of_kind{};
  /// Turns the rule off.
  bool force = false;
  /// Set when the input is read-only. Its output is then read-only too, and the same command must
  /// be able to run again.
  bool allow_read_only = false;
  /// The end of a refusal's message.
  std::string remedy = "pass --force to replace it";

  /// Throws a UsageError if something at `path` may not be replaced. A symbolic link is judged by
  /// the file that it leads to.
  void check(const std::filesystem::path& path) const;
};

/// Throws a UsageError if `output` is one of `inputs`, under any name.
void refuse_to_overwrite(std::span<const std::filesystem::path> inputs,
                         const std::filesystem::path& output);

}  // namespace widelane::files
