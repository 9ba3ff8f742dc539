#include "files/output_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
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

void refuse_to_overwrite(std::span<const fs::path> inputs, const fs::path& output) {
  for (const fs::path& input : inputs) {
    std::error_code absent;
    if (fs::equivalent(input, output, absent)) {
      throw UsageError("the output " + output.string() + " is the same file as the input " +
                       input.string());
    }
  }
}

bool is_standard_output(const fs::path& path) {
  struct stat file{};
  struct stat standard{};
  return stat(path.c_str(), &file) == 0 && fstat(STDOUT_FILENO, &standard) == 0 &&
         file.st_dev == standard.st_dev && file.st_ino == standard.st_ino && !S_ISCHR(file.st_mode);
}

OutputFile::OutputFile(fs::path path) : path_(std::move(path)) {
  struct stat earlier{};
  const bool exists = stat(path_.c_str(), &earlier) == 0;
  if (!exists && errno != ENOENT) fail_io("write", path_);
  if (is_standard_output(path_)) {
    // The shell may have opened a file to append to it.
    descriptor_ = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
  } else if (exists && !S_ISREG(earlier.st_mode)) {
    descriptor_ = open(path_.c_str(), O_WRONLY | O_CLOEXEC);
  } else {
    // A symbolic link stays, and the file behind it is replaced.
    target_ = exists ? fs::canonical(path_) : path_;
    temporary_ = temporary_in(target_.parent_path());
    const mode_t mode = exists ? earlier.st_mode & 0777 : 0666;
    descriptor_ = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    // Undoes the umask. File systems without modes may refuse, which does no harm.
    if (exists && descriptor_ >= 0) fchmod(descriptor_, mode);
  }
  if (descriptor_ < 0) fail_io("write", path_);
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
  // Some file systems report a full disk only here, and a crash must not leave an empty file in
  // place of the earlier one.
  if (can_rewrite() && fsync(descriptor_) != 0 && errno != EINVAL) fail_io("write", path_);
  if (close(std::exchange(descriptor_, -1)) != 0) fail_io("write", path_);
  check_interrupt();
  if (can_rewrite() && std::rename(temporary_.c_str(), target_.c_str()) != 0) {
    fail_io("write", path_);
  }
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
