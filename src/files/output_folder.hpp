// Several files that appear in a folder only once all of them are written.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "files/overwrite.hpp"
#include "files/permissions.hpp"

namespace widelane::files {

/// Collects files in a private temporary folder, which the destructor removes. If `path` exists
/// already, its permissions and what else it holds are left alone.
class OutputFolder {
 public:
  struct Entry {
    /// The file's path within the folder, which must have been checked not to leave it.
    std::string name;
    OverwriteRule rule;
  };

  /// Throws unless every entry's rule allows it to be written. A new folder gets `permissions`.
  OutputFolder(const std::filesystem::path& path, std::vector<Entry> entries,
               Permissions permissions);
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;
  ~OutputFolder();

  /// Where to write the file of the entry with this name. Its subfolder is made if need be.
  [[nodiscard]] std::filesystem::path staged(const std::string& name) const;

  void commit();

 private:
  void check_entries() const;
  void open_to_readers(const std::filesystem::path& folder) const;

  std::filesystem::path path_;
  std::vector<Entry> entries_;
  Permissions permissions_;
  bool existed_;
  std::filesystem::path staging_;
};

}  // namespace widelane::files
