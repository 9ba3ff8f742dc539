// An output file that is written atomically: it appears whole or not at all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include "files/overwrite.hpp"
#include "files/permissions.hpp"

namespace widelane::files {

/// Writes to a temporary file beside `path`. commit() renames it, and otherwise the destructor
/// removes it. If `path` is a link, the rename replaces the link and leaves its target unchanged. A
/// device, a pipe or an open descriptor is written in place, since a rename would replace it.
class OutputFile {
 public:
  /// The file gets `permissions`, limited to those of any file that it replaces. Without
  /// `permissions`, it gets those of the file that it replaces, or else what the umask allows.
  OutputFile(std::filesystem::path path, OverwriteRule rule,
             std::optional<Permissions> permissions = {});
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
  void create_temporary(bool replaces);
  void flush();
  void send(std::span<const std::byte> bytes);

  std::filesystem::path path_;
  OverwriteRule rule_;
  std::optional<Permissions> permissions_;
  std::filesystem::path temporary_;
  int descriptor_ = -1;
  std::vector<std::byte> buffer_;
  std::uint64_t flushed_ = 0;
};

/// Whether `path` is the pipe or file that standard output goes to.
bool is_standard_output(const std::filesystem::path& path);

/// The descriptor of this process that `path` stands for, as /dev/stderr and /dev/fd/3 do.
std::optional<int> open_descriptor_named(const std::filesystem::path& path);

/// An unused hidden name in `folder`.
std::filesystem::path temporary_in(const std::filesystem::path& folder);

}  // namespace widelane::files
