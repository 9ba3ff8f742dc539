#include "files/model_folder.hpp"

#include <algorithm>
#include <system_error>

#include "files/shard_index.hpp"
#include "format/errors.hpp"
#include "format/limits.hpp"

namespace widelane::files {
namespace {

namespace fs = std::filesystem;

/// `ancestors` ends with the folder to list. They expose a link that leads back to one of them.
void list(std::vector<fs::path>& ancestors, const std::string& prefix, const fs::path& except,
          FolderListing& listing) {
  check_limit("levels of folders", ancestors.size(), kMaxFolderDepth);
  std::error_code error;
  const fs::directory_iterator entries(ancestors.back(), error);
  if (error) throw Error("cannot list " + ancestors.back().string() + ": " + error.message());
  for (const fs::directory_entry& entry : entries) {
    const std::string name = entry.path().filename();
    const auto is_entry = [&](const fs::path& other) {
      return fs::equivalent(entry, other, error);
    };
    // Weights are listed whatever they are, so that reading them says what is wrong.
    const bool is_weights = names_safetensors(name) || names_shard_index(name);
    if (name.starts_with('.') || (!is_weights && is_entry(except))) continue;
    if (!is_plain_name(name)) {
      listing.left_out.push_back(prefix + name);
    } else if (entry.is_directory(error) && std::ranges::none_of(ancestors, is_entry)) {
      ancestors.push_back(entry);
      list(ancestors, prefix + name + '/', except, listing);
      ancestors.pop_back();
    } else {
      (is_weights || entry.is_regular_file(error) ? listing.files : listing.left_out)
          .push_back(prefix + name);
    }
    check_limit("members", listing.files.size() + listing.left_out.size(), kMaxMembers);
  }
}

}  // namespace

FolderListing list_model_folder(const fs::path& folder, const fs::path& except) {
  FolderListing listing;
  std::vector ancestors{folder};
  list(ancestors, "", except, listing);
  std::ranges::sort(listing.files);
  std::ranges::sort(listing.left_out);
  if (std::ranges::none_of(listing.files, names_safetensors) &&
      std::ranges::none_of(listing.files, names_shard_index)) {
    throw UsageError("the folder " + folder.string() +
                     " has no model.safetensors.index.json and no safetensors file; name the file "
                     "to read");
  }
  return listing;
}

void require_path_in_folder(std::string_view path) {
  std::size_t depth = 0;
  for (std::size_t start = 0; start <= path.size();) {
    const std::string_view name = path.substr(start, path.find('/', start) - start);
    if (!is_plain_name(name) || name.starts_with('.')) {
      throw FormatError("the member name " + in_quotes(path) +
                        " is not the path of a visible file inside a folder");
    }
    check_limit("levels of folders", ++depth, kMaxFolderDepth);
    start += name.size() + 1;
  }
}

}  // namespace widelane::files
