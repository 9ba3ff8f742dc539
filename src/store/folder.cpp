#include "store/folder.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <thread>

#include "core/clock.hpp"
#include "format/errors.hpp"
#include "widelane/interrupt.hpp"

namespace widelane::storage {
namespace {

using files::fail_io;

void make_folder(const std::filesystem::path& path) {
  if (mkdir(path.c_str(), 0700) == 0 || errno == EEXIST) return;
  if (errno == ENOENT && path.has_relative_path()) {
    make_folder(path.parent_path());
    if (mkdir(path.c_str(), 0700) == 0 || errno == EEXIST) return;
  }
  fail_io("make the folder", path);
}

}  // namespace

Folder::Folder(std::filesystem::path path) : path_(std::move(path)) {
  make_folder(path_);
  struct stat found{};
  if (lstat(path_.c_str(), &found) != 0) fail_io("open", path_);
  if (!S_ISDIR(found.st_mode) || found.st_uid != geteuid()) {
    throw Error(path_.string() + " is not a folder of this user's");
  }
}

u64 Folder::free_bytes() const {
  std::error_code unknown;
  return std::filesystem::space(path_, unknown).available;
}

Descriptor Folder::open(const std::string& name, int flags) {
  const std::filesystem::path path = path_ / name;
  const auto attempt = [&] {
    return Descriptor(::open(path.c_str(), flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600));
  };
  Descriptor file = attempt();
  if (!file && errno == ENOENT) {
    if ((flags & O_CREAT) == 0) return file;
    make_folder(path.parent_path());
    file = attempt();
  }
  if (!file) fail_io("open", path);
  return file;
}

void Folder::write(const Descriptor& file, u64 offset, Bytes bytes) {
  while (!bytes.empty()) {
    const ssize_t count =
        pwrite(file.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) fail_io("write in", path_);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

std::size_t Folder::read(const Descriptor& file, u64 offset, std::span<std::byte> into) {
  std::size_t done = 0;
  while (done < into.size()) {
    const ssize_t count =
        pread(file.get(), &into[done], into.size() - done, static_cast<off_t>(offset + done));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_io("read in", path_);
    if (count == 0) break;
    done += count;
  }
  return done;
}

void Folder::sync(const Descriptor& file) {
  if (fsync(file.get()) != 0 && errno != EINVAL) fail_io("sync", path_);
}

void Folder::sync_all() {
  if (syncfs(open(".", O_RDONLY).get()) != 0) fail_io("sync", path_);
}

void Folder::rename(const std::string& from, const std::string& to) {
  const std::filesystem::path target = path_ / to;
  const auto attempt = [&] { return ::rename((path_ / from).c_str(), target.c_str()) == 0; };
  if (attempt()) return;
  if (errno == ENOENT) {
    make_folder(target.parent_path());
    if (attempt()) return;
  }
  fail_io("replace", target);
}

void Folder::remove(const std::string& name) {
  if (unlink((path_ / name).c_str()) != 0 && errno != ENOENT) fail_io("remove", path_ / name);
}

std::optional<struct stat> Folder::status(const std::string& name) const {
  struct stat found{};
  if (lstat((path_ / name).c_str(), &found) == 0) return found;
  if (errno != ENOENT) fail_io("look at", path_ / name);
  return {};
}

struct stat Folder::status(const Descriptor& file) const {
  struct stat found{};
  if (fstat(file.get(), &found) != 0) fail_io("look into", path_);
  return found;
}

void Folder::truncate(const Descriptor& file, u64 size) const {
  if (ftruncate(file.get(), static_cast<off_t>(size)) != 0) fail_io("write in", path_);
}

bool Folder::try_lock(const Descriptor& file) const {
  while (flock(file.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK) return false;
    if (errno != EINTR) fail_io("lock", path_);
  }
  return true;
}

std::vector<std::string> Folder::names_in(const std::string& name) const {
  std::vector<std::string> names;
  if (const auto found = status(name); !found || !S_ISDIR(found->st_mode)) return names;
  std::error_code error;
  for (std::filesystem::directory_iterator each(path_ / name, error), end; !error && each != end;
       each.increment(error)) {
    names.push_back(each->path().filename());
  }
  if (error) throw Error("cannot list " + (path_ / name).string() + ": " + error.message());
  return names;
}

FolderLock::FolderLock(Folder& folder, double timeout)
    : file_(folder.open("lock", O_RDWR | O_CREAT)) {
  // A holder that is making progress keeps changing the journal's size. The timeout restarts at
  // each change, up to 30 timeouts in all.
  const auto progress = [&] {
    const auto index = folder.status("index");
    return index ? index->st_size : 0;
  };
  const double start = now();
  double since = start;
  for (off_t seen = -1; !folder.try_lock(file_);) {
    if (const off_t size = progress(); size != seen) std::tie(seen, since) = std::pair(size, now());
    if (now() - since > timeout || now() - start > 30 * timeout) {
      throw Error("another process keeps " + folder.path().string() + " locked");
    }
    check_interrupt();
    std::this_thread::sleep_for(std::chrono::microseconds(300));
  }
}

// The lock is released explicitly. A forked child may hold a copy of the descriptor, and then
// closing ours would not release it.
FolderLock::~FolderLock() { flock(file_.get(), LOCK_UN); }

}  // namespace widelane::storage
