// Telling what a file is from its first bytes. Names and extensions play no part.
#pragma once

#include <filesystem>
#include <memory>

#include "files/archive.hpp"

namespace widelane::files {

enum class FileKind { kSafetensors, kNpy, kNpz, kShardIndex, kPack, kFrame };

/// A folder stands for the shard index in it. Throws a FormatError for any other file, which says
/// what it is if that can be told.
FileKind detect(const std::filesystem::path& path);

/// Opens anything but a frame.
std::unique_ptr<Archive> open_archive(const std::filesystem::path& path);

/// Throws the FormatError that says how to convert a PyTorch checkpoint.
[[noreturn]] void refuse_pickle();

}  // namespace widelane::files
