// Packing, unpacking and inspecting files, in bounded memory. A FormatError starts with the
// input's path. No failure leaves any output behind, or changes a file that was there before.
#pragma once

#include <filesystem>
#include <optional>

#include "files/archive.hpp"
#include "files/report.hpp"
#include "widelane/codec.hpp"

namespace widelane::files {

struct PackOptions {
  /// CodecChoice says which tensors stay exact. A tensor that lacks the codec's channel axis uses
  /// its last axis.
  Codec codec{};
  /// What opaque npy arrays of this item size hold.
  std::optional<DType> opaque_dtype{};
  /// Replaces the output even if it is read-only, or is not a pack.
  bool force = false;
};

struct UnpackOptions {
  /// Replaces outputs even if they are read-only, or of another kind than is written.
  bool force = false;
};

Report pack(const std::filesystem::path& input, const std::filesystem::path& output,
            const PackOptions& options = {}, const Progress& progress = {});

/// `output` is a folder if the pack was made from shards or from a folder. The report's members
/// have no tensors.
Report unpack(const std::filesystem::path& input, const std::filesystem::path& output,
              const UnpackOptions& options = {}, const Progress& progress = {});

/// Checks every header; with `verify`, also reads and decodes everything else.
Report inspect(const std::filesystem::path& path, bool verify, const Progress& progress = {});

}  // namespace widelane::files
