// A file that appears whole or not at all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

namespace widelane::files {

/// Writes to a temporary beside `path`, which commit() renames and the destructor otherwise
/// removes. A device, a pipe or standard output is written in place, since a rename would replace
/// it.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::span<const std::byte> bytes);
  /// Bytes written so far.
  [[nodiscard]] std::uint64_t size() const { return flushed_ + buffer_.size(); }

  [[nodiscard]] bool can_rewrite() const { return !temporary_.empty(); }
  /// Replaces what one earlier write() put at `offset`.
  void rewrite(std::uint64_t offset, std::span<const std::byte> bytes);

  void commit();

 private:
  void flush();
  void send(std::span<const std::byte> bytes);

  std::filesystem::path path_;
  std::filesystem::path target_;
  std::filesystem::path temporary_;
  int descriptor_ = -1;
  std::vector<std::byte> buffer_;
  std::uint64_t flushed_ = 0;
};

/// Whether `path` is the pipe or file that standard output goes to.
bool is_standard_output(const std::filesystem::path& path);

/// An unused hidden name in `folder`.
std::filesystem::path temporary_in(const std::filesystem::path& folder);

/// Throws a UsageError if `output` is one of `inputs`, under any name.
void refuse_to_overwrite(std::span<const std::filesystem::path> inputs,
                         const std::filesystem::path& output);

}  // namespace widelane::files
