// npy: a magic string, a version, a Python dict that describes one array, then its bytes.
#pragma once

#include <optional>
#include <string_view>

#include "files/archive.hpp"
#include "files/layout.hpp"

namespace widelane::files {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

/// Reads the header of the archive's current member. As for numpy, a member without the magic
/// string is plain bytes, and so is whatever follows the array. An opaque array whose items have
/// the size of `opaque_dtype` gets that type.
Layout read_npy_layout(Archive& archive, const Member& member, std::optional<DType> opaque_dtype);

/// Whether this is an opaque array of two-byte items, which is how numpy saves bfloat16.
bool may_be_bfloat16(const TensorEntry& tensor);

}  // namespace widelane::files
