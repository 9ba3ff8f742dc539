// The files that subcommands other than pack and unpack write: plots, pages, machine files and
// profiles. Each is checked before the work begins, so that a wrong name destroys nothing.
#pragma once

#include <filesystem>
#include <string>

#include "command.hpp"

namespace widelane::cli {

/// Throws a UsageError if `path` holds anything but a machine file.
void check_machine_file(const std::filesystem::path& path);

/// Throws a UsageError if `path` holds anything but an HTML page.
void check_page(const std::filesystem::path& path);

/// Throws a UsageError if `path` is a link, or holds anything but a page of `bench --report`.
void check_report_page(const std::filesystem::path& path);

/// Throws a UsageError if `path` is a symbolic link, or a file of the model in the folder `model`.
void check_profile(const std::filesystem::path& path, const std::filesystem::path& model);

/// Python writes to the file behind a link, which other names may share. Throws a UsageError if
/// `path` is a symbolic link, or one of several hard links to a file.
void refuse_link(const std::filesystem::path& path);

}  // namespace widelane::cli
