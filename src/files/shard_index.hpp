// model.safetensors.index.json, which says what files a checkpoint is split into.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

namespace widelane::files {

/// Throws a FormatError unless `name` can only mean a file directly inside a folder.
void require_plain_name(std::string_view name);

/// The file that stands for a model's folder: its shard index, or else its safetensors file.
std::filesystem::path find_checkpoint(const std::filesystem::path& folder);

/// The shards that an index names, each once, sorted by name.
std::vector<std::filesystem::path> shards_of(const std::filesystem::path& index);

}  // namespace widelane::files
