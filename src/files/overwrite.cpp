#include "files/overwrite.hpp"

#include <unistd.h>

#include <system_error>

#include "format/errors.hpp"

namespace widelane::files {
namespace {

namespace fs = std::filesystem;

bool has_kind(const OverwriteRule& rule, const fs::path& path) {
  try {
    return rule.is_of_kind(path);
  } catch (const Error&) {
    return false;
  }
}

/// The mode is read too, because access() lets root write to any file.
bool is_read_only(const fs::path& path) {
  return (fs::status(path).permissions() & fs::perms::owner_write) == fs::perms::none ||
         access(path.c_str(), W_OK) != 0;
}

}  // namespace

void OverwriteRule::check(const fs::path& path) const {
  std::error_code absent;
  const fs::file_status status = fs::status(path, absent);
  if (force || !fs::exists(status)) return;
  if (fs::is_regular_file(status) && fs::is_empty(path)) return;
  if (!fs::is_regular_file(status) || !has_kind(*this, path)) {
    throw UsageError("the output " + path.string() + " exists and is not " + kind + "; " + remedy);
  }
  // Replacing a symbolic link does not change its target, so a read-only target is no obstacle.
  if (!allow_read_only && !fs::is_symlink(path) && is_read_only(path)) {
    throw UsageError("the output " + path.string() + " exists and is read-only; " + remedy);
  }
}

void refuse_to_overwrite(std::span<const fs::path> inputs, const fs::path& output) {
  for (const fs::path& input : inputs) {
    std::error_code absent;
    if (fs::equivalent(input, output, absent)) {
      throw UsageError("the output " + output.string() + " is the same file as the input " +
                       input.string());
    }
  }
}

}  // namespace widelane::files
