// File permissions. An output is accessible to the same users as its input, and to no others.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <span>
#include <string>

namespace widelane::files {

/// Who may use a file: its mode, the group that the mode refers to, and its access control list.
class Permissions {
 public:
  /// The permissions that all of these files grant. There must be at least one. Links are followed.
  explicit Permissions(std::span<const std::filesystem::path> files);

  [[nodiscard]] bool is_read_only() const;

  /// Removes access for users who cannot enter `folder`, and so could not reach a file in it.
  void restrict_to_folder(const std::filesystem::path& folder);
  /// Removes access for users who cannot use the file at `path`, if there is one.
  void restrict_to_file(const std::filesystem::path& path);

  /// Gives these permissions to an open file that only its owner can use so far. A file system
  /// without permissions may refuse, which is not an error.
  void apply_to_file(int descriptor) const;
  /// The same for a folder. Whoever may read the files may enter it, and its owner may write to it.
  void apply_to_folder(int descriptor) const;

 private:
  mode_t mode_ = 0777;
  gid_t group_ = 0;
  /// The extended attribute as Linux stores it, or empty if the mode says everything.
  std::string acl_;
};

}  // namespace widelane::files
