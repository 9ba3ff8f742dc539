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

fs::path OutputFolder::staged(const std::string& name) const {
  fs::path folder = staging_;
  for (const fs::path& part : fs::path(name).parent_path()) {
    folder /= part;
    if (fs::is_directory(folder)) continue;
    if (mkdir(folder.c_str(), S_IRWXU) != 0) fail_io("write", path_ / name);
    open_to_readers(folder);
  }
  return staging_ / name;
}

void OutputFolder::open_to_readers(const fs::path& folder) const {
  const Descriptor descriptor(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!descriptor) fail_io("write", path_);
  permissions_.apply_to_folder(descriptor.get());
}

void OutputFolder::commit() {
  check_interrupt();
  if (!existed_) {
    open_to_readers(staging_);
    if (std::rename(staging_.c_str(), path_.c_str()) != 0) fail_io("write", path_);
    return;
  }
  // Another program may have written to the folder in the meantime.
  check_entries();
  // A rename replaces a symbolic link to a file instead of following it.
  // An index must not appear before the shards that it names.
  std::ranges::stable_partition(entries_,
                                [](const Entry& entry) { return !entry.name.ends_with(".json"); });
  for (const Entry& entry : entries_) {
    // A subfolder that is new moves as a whole, with the first of its files.
    fs::path moved;
    for (const fs::path& part : fs::path(entry.name)) {
      moved /= part;
      if (!fs::is_directory(path_ / moved)) break;
    }
    if (!fs::exists(staging_ / entry.name)) continue;
    const fs::path target = path_ / moved;
    if (std::rename((staging_ / moved).c_str(), target.c_str()) != 0) fail_io("write", target);
  }
}

void OutputFolder::check_entries() const {
  for (const Entry& entry : entries_) {
    const fs::path target = path_ / entry.name;
    for (fs::path folder = fs::path(entry.name).parent_path(); !folder.empty();
         folder = folder.parent_path()) {
      if (fs::exists(fs::symlink_status(path_ / folder)) && !fs::is_directory(path_ / folder))
        throw Error("cannot write into " + (path_ / folder).string() + ": it is not a folder");
    }
    const fs::file_status earlier = fs::symlink_status(target);
    if (fs::exists(earlier) && !fs::is_regular_file(earlier) && !fs::is_symlink(earlier)) {
      throw Error("cannot replace " + target.string() + ": it is not a regular file");
    }
    entry.rule.check(target);
  }
}

}  // namespace widelane::files
