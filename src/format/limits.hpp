// What a file may claim. Each limit is checked before anything is allocated for the claim.
// docs/limits.md states them.
#pragma once

#include <cstddef>

#include "core/json.hpp"

namespace widelane::files {

/// The size of a safetensors header or a shard index. The safetensors library has the same limit.
inline constexpr std::size_t kMaxJsonBytes = 100'000'000;
inline constexpr std::size_t kMaxNpyHeaderBytes = std::size_t{1} << 20;
/// The depth to which brackets may nest, in JSON and in an npy header.
inline constexpr int kMaxNesting = kMostJsonDepth;
/// The number of tensors in one input, summed over all of its members.
inline constexpr std::size_t kMaxTensors = 1'000'000;
inline constexpr std::size_t kMaxMembers = 1'000'000;
inline constexpr std::size_t kMaxMemberNameBytes = 4096;
/// The names in the path of a file within a model's folder, its own included.
inline constexpr std::size_t kMaxFolderDepth = 16;

/// The most of a tensor that is in memory at once, and the most that a pack's record restores.
inline constexpr std::size_t kMaxPieceBytes = std::size_t{32} << 20;
/// Bytes that are copied without being coded move in blocks of this size.
inline constexpr std::size_t kBlockBytes = std::size_t{1} << 20;

}  // namespace widelane::files
