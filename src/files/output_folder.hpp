// Several files that appear in a folder only once all of them are written.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace widelane::files {

/// Collects files in a temporary folder, which the destructor removes. If `path` exists already,
/// what else it holds is left alone.
class OutputFolder {
 public:
  explicit OutputFolder(const std::filesystem::path& path);
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;
  ~OutputFolder();

  /// Where to write the file that commit() will call `name`, which passed require_plain_name().
  std::filesystem::path stage(const std::string& name);

  void commit();

 private:
  std::filesystem::path path_;
  bool existed_;
  std::filesystem::path staging_;
  std::vector<std::string> names_;
};

}  // namespace widelane::files
