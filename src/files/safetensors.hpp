// safetensors: a 64-bit length, that much JSON, then the tensors' bytes.
#pragma once

#include <cstdint>

#include "files/archive.hpp"
#include "files/layout.hpp"

namespace widelane::files {

/// Reads the header of the archive's current member, and checks it against the member's `size`.
Layout read_safetensors_layout(Archive& archive, std::uint64_t size);

}  // namespace widelane::files
