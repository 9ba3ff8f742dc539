#include "store/pending_file.hpp"

#include <fcntl.h>

#include <random>

namespace widelane::storage {
namespace {

std::string path_of(const std::string& name) { return "pending/" + name; }

/// A process id would not be unique, because containers that share a folder may repeat it.
std::string random_name() {
  thread_local std::random_device entropy;
  return to_hex(std::uniform_int_distribution<u64>()(entropy));
}

}  // namespace

PendingFile::PendingFile(Folder& folder, u64 bytes)
    : folder_(folder),
      name_(path_of(random_name())),
      file_(folder.open(name_, O_WRONLY | O_CREAT | O_EXCL)) {
  if (!folder_.try_lock(file_))
    throw Error("another process has locked " + (folder_.path() / name_).string());
  folder_.truncate(file_, bytes);
}

PendingFile::~PendingFile() {
  if (is_renamed_) return;
  // If the removal fails, closing the file unlocks it, and the next sweep removes it.
  std::error_code ignored;
  std::filesystem::remove(folder_.path() / name_, ignored);
}

void PendingFile::write(std::span<const Bytes> pieces) {
  for (u64 offset = 0; const Bytes piece : pieces) {
    folder_.write(file_, offset, piece);
    offset += piece.size();
  }
}

void PendingFile::rename_to(const std::string& name) {
  folder_.rename(name_, name);
  is_renamed_ = true;
}

u64 sweep_pending_files(Folder& folder) {
  u64 reserved = 0;
  for (const std::string& name : folder.names_in("pending")) {
    if (!from_hex<u64>(name)) continue;
    const std::string path = path_of(name);
    const auto status = folder.status(path);
    if (!status || !S_ISREG(status->st_mode)) continue;
    // NFS grants an exclusive lock only on a file that is open for writing.
    const Descriptor file = folder.open(path, O_WRONLY);
    if (!file) continue;
    if (folder.try_lock(file)) {
      folder.remove(path);
    } else {
      reserved += blocks_of(status->st_size);
    }
  }
  return reserved;
}

}  // namespace widelane::storage
