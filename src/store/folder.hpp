// The disk tier's system calls, with names relative to its folder. Tests override the virtual ones
// to inject faults.
#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/descriptor.hpp"
#include "store/chunk.hpp"

namespace widelane::storage {

/// Rounds a file's size up to whole blocks of 4 KiB, which is what it counts for in the capacity.
inline u64 blocks_of(u64 bytes) {
  constexpr u64 kBlock = 4096;
  return ceil_div(bytes, kBlock) * kBlock;
}

class Folder {
 public:
  /// Creates the folder with mode 0700 if it is missing. Throws if it belongs to another user.
  explicit Folder(std::filesystem::path path);
  virtual ~Folder() = default;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] u64 free_bytes() const;

  /// Returns an empty descriptor if the file is absent and `flags` lacks O_CREAT. Symbolic links
  /// are not followed.
  virtual Descriptor open(const std::string& name, int flags);
  virtual void write(const Descriptor& file, u64 offset, Bytes bytes);
  /// Returns the bytes read, which are fewer than `into` holds only at the end of the file.
  virtual std::size_t read(const Descriptor& file, u64 offset, std::span<std::byte> into);
  virtual void sync(const Descriptor& file);
  /// Syncs the whole file system that holds the folder.
  virtual void sync_all();
  /// Creates the folder of `to` if it is missing.
  virtual void rename(const std::string& from, const std::string& to);
  /// Removing a file that does not exist succeeds.
  virtual void remove(const std::string& name);

  [[nodiscard]] std::optional<struct stat> status(const std::string& name) const;
  [[nodiscard]] struct stat status(const Descriptor& file) const;
  void truncate(const Descriptor& file, u64 size) const;
  /// Takes an exclusive flock() without waiting. Returns false if the file is already locked.
  [[nodiscard]] bool try_lock(const Descriptor& file) const;
  [[nodiscard]] std::vector<std::string> names_in(const std::string& name) const;

 private:
  std::filesystem::path path_;
};

/// An exclusive flock() on the folder's lock file. It also excludes other holders in this process,
/// and the kernel releases it if the process dies.
class FolderLock {
 public:
  FolderLock(Folder& folder, double timeout);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

 private:
  Descriptor file_;
};

}  // namespace widelane::storage
