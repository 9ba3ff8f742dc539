// Telling what a file is from its first bytes. Names and extensions play no part.
#pragma once

#include <filesystem>
#include <memory>
#include <set>
#include <string>

#include "files/archive.hpp"

namespace widelane::files {

enum class FileKind { kSafetensors, kNpy, kNpz, kShardIndex, kFolder, kPack, kFrame };

/// Throws a FormatError for any other file. The message says what the file is, if that is known.
FileKind detect(const std::filesystem::path& path);

// detect() picks the reader that will best explain what is wrong with a file, so it takes any zip
// file for an npz, and any JSON for an index. The functions below are stricter, because a true
// result lets the file be overwritten. They may throw a FormatError for a file of another kind.

bool is_pack(const std::filesystem::path& path);
bool is_npy(const std::filesystem::path& path);
bool is_safetensors(const std::filesystem::path& path);
bool is_shard_index(const std::filesystem::path& path);
/// Every member's name must end in ".npy", or be one of `other_members`.
bool is_npz(const std::filesystem::path& path, const std::set<std::string>& other_members);

/// Opens anything but a frame. A folder is read without the file `except`.
std::unique_ptr<Archive> open_archive(const std::filesystem::path& path,
                                      const std::filesystem::path& except = {});

/// Throws the FormatError that says how to convert a PyTorch checkpoint.
[[noreturn]] void refuse_pickle();

}  // namespace widelane::files
