// model.safetensors.index.json, which says what files a checkpoint is split into.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

namespace widelane::files {

/// Whether `name` can only mean a file directly inside a folder.
bool is_plain_name(std::string_view name);
/// Throws a FormatError unless a shard's name is plain.
void require_plain_name(std::string_view name);

/// The shards that an index names, each once, sorted by name.
std::vector<std::filesystem::path> shards_of(const std::filesystem::path& index);

}  // namespace widelane::files
