#include "files/input_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "files/fields.hpp"
#include "files/interrupt.hpp"
#include "format/errors.hpp"

namespace widelane::files {

// Without O_NONBLOCK, opening a named pipe would wait for a writer before it could be refused.
InputFile::InputFile(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (!descriptor_) fail_io("open", path_);
  struct stat status{};
  if (fstat(descriptor_.get(), &status) != 0 || !S_ISREG(status.st_mode)) {
    throw Error("cannot read " + path_.string() + ": it is not a regular file");
  }
  size_ = static_cast<std::uint64_t>(status.st_size);
}

void InputFile::require(std::uint64_t offset, std::uint64_t count) const {
  if (offset <= size_ && count <= size_ - offset) return;
  throw FormatError("the file is truncated: it has " + std::to_string(size_) + " bytes, but " +
                    std::to_string(count) + " are expected at offset " + std::to_string(offset));
}

void InputFile::read(std::uint64_t offset, std::span<std::byte> into) const {
  require(offset, into.size());
  while (!into.empty()) {
    check_interrupt();
    const ssize_t count =
        pread(descriptor_.get(), into.data(), into.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_io("read", path_);
    if (count == 0) throw FormatError("the file was truncated while it was being read");
    into = into.subspan(static_cast<std::size_t>(count));
    offset += static_cast<std::uint64_t>(count);
  }
}

std::string InputFile::read(std::uint64_t offset, std::size_t count) const {
  require(offset, count);
  std::string bytes(count, '\0');
  read(offset, writable_bytes_of(bytes));
  return bytes;
}

}  // namespace widelane::files
