#include "files/output_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdio>
#include <random>
#include <string>
#include <utility>

#include "files/interrupt.hpp"
#include "format/errors.hpp"
#include "format/limits.hpp"

namespace widelane::files {

namespace fs = std::filesystem;

fs::path temporary_in(const fs::path& folder) {
  std::random_device random;
  return folder / (".widelane-" + std::to_string(random()) + "-" + std::to_string(random()));
}

bool is_standard_output(const fs::path& path) {
  struct stat file{};
  struct stat standard{};
  return stat(path.c_str(), &file) == 0 && fstat(STDOUT_FILENO, &standard) == 0 &&
         file.st_dev == standard.st_dev && file.st_ino == standard.st_ino && !S_ISCHR(file.st_mode);
}

std::optional<int> open_descriptor_named(const fs::path& path) {
  if (is_standard_output(path)) return STDOUT_FILENO;
  // Linux follows no more symbolic links than this.
  constexpr int kMostLinks = 40;
  std::error_code error;
  fs::path link = fs::absolute(path, error);
  for (int count = 0; count < kMostLinks && !error; ++count) {
    if (fs::equivalent(link.parent_path(), "/proc/self/fd", error)) {
      const std::string name = link.filename();
      int number = -1;
      std::from_chars(name.data(), name.data() + name.size(), number);
      return number;
    }
    link = link.parent_path() / fs::read_symlink(link, error);
  }
  return std::nullopt;
}

OutputFile::OutputFile(fs::path path, OverwriteRule rule, std::optional<Permissions> permissions)
    : path_(std::move(path)), rule_(std::move(rule)), permissions_(std::move(permissions)) {
  struct stat earlier{};
  const bool exists = stat(path_.c_str(), &earlier) == 0;
  if (!exists && errno != ENOENT) fail_io("write", path_);
  const bool is_special = exists && !S_ISREG(earlier.st_mode);
  if (is_special && !is_standard_output(path_)) {
    if (S_ISBLK(earlier.st_mode)) rule_.check(path_);
    descriptor_ = open(path_.c_str(), O_WRONLY | O_CLOEXEC);
  } else if (const std::optional<int> number = open_descriptor_named(path_)) {
    // Duplicate the descriptor instead of reopening its file, which the shell may have opened for
    // appending.
    descriptor_ = fcntl(*number, F_DUPFD_CLOEXEC, 0);
  } else {
    rule_.check(path_);
    create_temporary(exists);
  }
  if (descriptor_ < 0) fail_io("write", path_);
}

void OutputFile::create_temporary(bool replaces) {
  if (permissions_) {
    permissions_->restrict_to_file(path_);
  } else if (replaces) {
    permissions_.emplace(std::span(&path_, 1));
  }
  temporary_ = temporary_in(path_.parent_path());
  // The file stays private until commit() sets its permissions, because anyone who opened it before
  // then could go on reading it.
  const mode_t mode = permissions_ ? 0600 : 0666;
  descriptor_ = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
}

OutputFile::~OutputFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

// One call's bytes are either all in the buffer or all in the file; rewrite() relies on it.
void OutputFile::write(std::span<const std::byte> bytes) {
  if (buffer_.size() + bytes.size() > kBlockBytes) flush();
  if (bytes.size() > kBlockBytes) {
    send(bytes);
  } else {
    buffer_.insert(buffer_.end(), bytes.begin(), bytes.end());
  }
}

void OutputFile::rewrite(std::uint64_t offset, std::span<const std::byte> bytes) {
  if (offset >= flushed_) {
    std::ranges::copy(bytes, std::span(buffer_).subspan(offset - flushed_).begin());
    return;
  }
  const ssize_t count = pwrite(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
  if (count != std::ssize(bytes)) fail_io("write", path_);
}

void OutputFile::commit() {
  flush();
  if (can_rewrite() && permissions_) permissions_->apply_to_file(descriptor_);
  // Sync before the rename. Some file systems report a full disk only here, and a crash must not
  // leave an empty file in place of the earlier one.
  if (can_rewrite() && fsync(descriptor_) != 0 && errno != EINVAL) fail_io("write", path_);
  if (close(std::exchange(descriptor_, -1)) != 0) fail_io("write", path_);
  check_interrupt();
  if (!can_rewrite()) return;
  // Another program may have put a file there in the meantime.
  rule_.check(path_);
  if (std::rename(temporary_.c_str(), path_.c_str()) != 0) fail_io("write", path_);
  temporary_.clear();
}

void OutputFile::flush() {
  send(buffer_);
  buffer_.clear();
}

void OutputFile::send(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    check_interrupt();
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_io("write", path_);
    bytes = bytes.subspan(static_cast<std::size_t>(count));
    flushed_ += static_cast<std::uint64_t>(count);
  }
}

}  // namespace widelane::files
