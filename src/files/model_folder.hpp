// A model's folder: safetensors files beside their config and tokenizer, in subfolders if it is a
// pipeline.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace widelane::files {

struct FolderListing {
  /// The regular files, by their paths within the folder, sorted. Links are followed.
  std::vector<std::string> files;
  /// Pipes, broken links and the like, and files whose names a pack cannot hold.
  std::vector<std::string> left_out;
};

/// Lists all but the file `except` and hidden entries, such as .git. Throws if there are no
/// weights.
FolderListing list_model_folder(const std::filesystem::path& folder,
                                const std::filesystem::path& except);

// In a folder, a file's name says what it is.
inline bool names_safetensors(std::string_view name) { return name.ends_with(".safetensors"); }
inline bool names_shard_index(std::string_view name) {
  return name.ends_with(".safetensors.index.json");
}

/// Throws a FormatError unless list_model_folder() could have given this path. Such a path cannot
/// leave the folder that it is unpacked into.
void require_path_in_folder(std::string_view path);

}  // namespace widelane::files
