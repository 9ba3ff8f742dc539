#include "files/permissions.hpp"

#include <linux/limits.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>

#include "format/errors.hpp"

namespace widelane::files {
namespace {

namespace fs = std::filesystem;

constexpr const char* kAclAttribute = "system.posix_acl_access";

struct stat status_of(const fs::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) fail_io("open", path);
  return status;
}

std::string acl_of(const fs::path& path) {
  std::string acl(XATTR_SIZE_MAX, '\0');
  const ssize_t size = getxattr(path.c_str(), kAclAttribute, acl.data(), acl.size());
  return acl.substr(0, std::max<ssize_t>(size, 0));
}

/// A mode that is safe under any group: the group and the others get only what both had.
mode_t for_any_group(mode_t mode) {
  const mode_t both = mode & (mode >> 3) & S_IRWXO;
  return (mode & ~(S_IRWXG | S_IRWXO)) | both << 3 | both;
}

bool set_group(int descriptor, gid_t group) {
  struct stat status{};
  if (fstat(descriptor, &status) == 0 && status.st_gid == group) return true;
  return fchown(descriptor, static_cast<uid_t>(-1), group) == 0;
}

}  // namespace

Permissions::Permissions(std::span<const fs::path> files)
    : group_(status_of(files.front()).st_gid), acl_(acl_of(files.front())) {
  bool same_users = true;
  for (const fs::path& file : files) {
    const struct stat status = status_of(file);
    mode_ &= status.st_mode;
    same_users = same_users && status.st_gid == group_ && acl_of(file) == acl_;
  }
  if (!same_users) {
    mode_ = for_any_group(mode_);
    acl_.clear();
  }
}

bool Permissions::is_read_only() const { return (mode_ & S_IWUSR) == 0; }

void Permissions::restrict_to_folder(const fs::path& folder) {
  const struct stat status = status_of(folder);
  mode_t entry = status.st_mode;
  if (status.st_gid != group_) entry = for_any_group(entry);
  if ((entry & S_IXGRP) == 0) mode_ &= ~S_IRWXG;
  if ((entry & S_IXOTH) == 0) mode_ &= ~S_IRWXO;
}

void Permissions::restrict_to_file(const fs::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) == 0) mode_ &= status.st_mode | S_IRWXU;
}

void Permissions::apply_to_file(int descriptor) const {
  bool same_users = set_group(descriptor, group_);
  if (same_users && !acl_.empty()) {
    same_users = fsetxattr(descriptor, kAclAttribute, acl_.data(), acl_.size(), 0) == 0;
  }
  fchmod(descriptor, same_users ? mode_ : for_any_group(mode_));
}

void Permissions::apply_to_folder(int descriptor) const {
  // A new folder inherits the set-group-ID bit of a shared parent, and should keep it.
  struct stat status{};
  fstat(descriptor, &status);
  const mode_t may_enter = (mode_ & (S_IRGRP | S_IROTH)) >> 2;
  mode_t mode = (status.st_mode & S_ISGID) | S_IRWXU | mode_ | may_enter;
  // With an access control list, the group's bits are a limit on its entries, and not a grant.
  if (!set_group(descriptor, group_) || !acl_.empty()) mode = for_any_group(mode);
  fchmod(descriptor, mode);
}

}  // namespace widelane::files
