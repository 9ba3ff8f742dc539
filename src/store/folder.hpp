// The file calls of the disk tier, within its own folder. Tests override them to make them fail.
#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/descriptor.hpp"
#include "store/chunk.hpp"

namespace widelane::storage {

class Folder {
 public:
  /// Makes it if need be, for its owner alone, and refuses one that is somebody else's.
  explicit Folder(std::filesystem::path path);
  virtual ~Folder() = default;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] u64 free_bytes() const;

  /// Empty if it is absent and not to be created. Links are not followed.
  virtual Descriptor open(const std::string& name, int flags);
  virtual void write(const Descriptor& file, u64 offset, Bytes bytes);
  /// Returns less only at the end of the file.
  virtual std::size_t read(const Descriptor& file, u64 offset, std::span<std::byte> into);
  virtual void sync(const Descriptor& file);
  /// The whole file system.
  virtual void sync_all();
  virtual void rename(const std::string& from, const std::string& to);
  /// What is absent is no failure.
  virtual void remove(const std::string& name);

  [[nodiscard]] std::optional<struct stat> status(const std::string& name) const;
  [[nodiscard]] struct stat status(const Descriptor& file) const;
  void truncate(const Descriptor& file, u64 size) const;
  [[nodiscard]] std::vector<std::string> names_in(const std::string& name) const;

 private:
  std::filesystem::path path_;
};

/// Excludes every other holder, in this process too. The kernel frees it if the process dies.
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
