#include "files/output_folder.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdio>
#include <system_error>
#include <utility>

#include "core/descriptor.hpp"
#include "files/interrupt.hpp"
#include "files/output_file.hpp"
#include "format/errors.hpp"

namespace widelane::files {

namespace fs = std::filesystem;

// Staging inside an existing folder keeps the renames on one file system, even at a mount point.
OutputFolder::OutputFolder(const fs::path& path, std::vector<Entry> entries,
                           Permissions permissions)
    : path_(path.has_filename() ? path : path.parent_path()),
      entries_(std::move(entries)),
      permissions_(std::move(permissions)),
      existed_(fs::exists(fs::symlink_status(path_))),
      staging_(temporary_in(existed_ ? path_ : path_.parent_path())) {
  if (existed_ && !fs::is_directory(path_)) {
    throw UsageError("this pack unpacks into a folder, and " + path_.string() + " is not one");
  }
  check_entries();
  if (mkdir(staging_.c_str(), S_IRWXU) != 0) fail_io("write", path_);
}

OutputFolder::~OutputFolder() {
  std::error_code ignored;
  fs::remove_all(staging_, ignored);
}

fs::path OutputFolder::staged(const std::string& name) const { return staging_ / name; }

void OutputFolder::commit() {
  check_interrupt();
  if (!existed_) {
    const Descriptor folder(open(staging_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (!folder) fail_io("write", path_);
    permissions_.apply_to_folder(folder.get());
    if (std::rename(staging_.c_str(), path_.c_str()) != 0) fail_io("write", path_);
    return;
  }
  // Another program may have written to the folder in the meantime.
  check_entries();
  // A rename replaces a symbolic link instead of following it, so nothing lands outside.
  // The first file is the index, which must not appear before the shards that it names.
  std::ranges::reverse(entries_);
  for (const Entry& entry : entries_) {
    const fs::path target = path_ / entry.name;
    if (std::rename(staged(entry.name).c_str(), target.c_str()) != 0) fail_io("write", target);
  }
}

void OutputFolder::check_entries() const {
  for (const Entry& entry : entries_) {
    const fs::path target = path_ / entry.name;
    const fs::file_status earlier = fs::symlink_status(target);
    if (fs::exists(earlier) && !fs::is_regular_file(earlier) && !fs::is_symlink(earlier)) {
      throw Error("cannot replace " + target.string() + ": it is not a regular file");
    }
    entry.rule.check(target);
  }
}

}  // namespace widelane::files
