#include "files/output_folder.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <cstdio>
#include <system_error>

#include "files/interrupt.hpp"
#include "files/output_file.hpp"
#include "format/errors.hpp"

namespace widelane::files {

namespace fs = std::filesystem;

// Staging inside an existing folder keeps the renames on one file system, even at a mount point.
OutputFolder::OutputFolder(const fs::path& path)
    : path_(path.has_filename() ? path : path.parent_path()),
      existed_(fs::exists(path_)),
      staging_(temporary_in(existed_ ? path_ : path_.parent_path())) {
  if (existed_ && !fs::is_directory(path_)) {
    throw UsageError("shards unpack into a folder, and " + path_.string() + " is not one");
  }
  if (mkdir(staging_.c_str(), 0777) != 0) fail_io("write", path_);
}

OutputFolder::~OutputFolder() {
  std::error_code ignored;
  fs::remove_all(staging_, ignored);
}

fs::path OutputFolder::stage(const std::string& name) {
  // Found now, this cannot stop commit() half way.
  const fs::file_status earlier = fs::symlink_status(path_ / name);
  if (fs::exists(earlier) && !fs::is_regular_file(earlier) && !fs::is_symlink(earlier)) {
    throw Error("cannot replace " + (path_ / name).string() + ": it is not a regular file");
  }
  names_.push_back(name);
  return staging_ / name;
}

void OutputFolder::commit() {
  check_interrupt();
  if (!existed_) {
    if (std::rename(staging_.c_str(), path_.c_str()) != 0) fail_io("write", path_);
    return;
  }
  // A rename replaces a symbolic link instead of following it, so nothing lands outside.
  // The first file is the index, which must not appear before the shards that it names.
  std::ranges::reverse(names_);
  for (const std::string& name : names_) {
    const fs::path target = path_ / name;
    if (std::rename((staging_ / name).c_str(), target.c_str()) != 0) fail_io("write", target);
  }
}

}  // namespace widelane::files
