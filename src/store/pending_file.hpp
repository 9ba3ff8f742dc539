// A chunk is written to a temporary file in `pending/`, without the folder's lock, and is renamed
// into place once it is whole. That lets several processes write at the same time.
//
// The file is also the chunk's reservation. It has its final size from the start, so that other
// writers can count it against the capacity. Its writer holds flock() on it, which the kernel
// releases if the process dies, so a pending file that nobody has locked is abandoned.
#pragma once

#include "store/folder.hpp"

namespace widelane::storage {

class PendingFile {
 public:
  /// Creates a file of `bytes`. The caller must hold the folder's lock, or sweep_pending_files()
  /// could find the file before it is locked.
  PendingFile(Folder& folder, u64 bytes);
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;
  /// Removes the file, unless it has been renamed.
  ~PendingFile();

  /// Writes the pieces one after another from the file's start.
  void write(std::span<const Bytes> pieces);
  void rename_to(const std::string& name);

 private:
  Folder& folder_;
  std::string name_;
  Descriptor file_;
  bool is_renamed_ = false;
};

/// Removes the abandoned pending files, and returns the bytes that the others reserve. The caller
/// must hold the folder's lock.
u64 sweep_pending_files(Folder& folder);

}  // namespace widelane::storage
