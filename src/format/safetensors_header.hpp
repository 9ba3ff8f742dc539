// The header of a safetensors file: a 64-bit length, and that much JSON.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "format/tensor_entry.hpp"

namespace widelane::files {

inline constexpr std::size_t kLengthBytes = 8;

/// The whole header's size, from the first kLengthBytes of a file of `size` bytes.
std::uint64_t safetensors_header_bytes(std::string_view start, std::uint64_t size);
/// Returns the tensors, sorted by offset. Throws a FormatError unless they exactly fill the rest of
/// the file.
std::vector<TensorEntry> safetensors_entries(std::string_view header, std::uint64_t size);

}  // namespace widelane::files
