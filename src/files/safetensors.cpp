#include "files/safetensors.hpp"

#include <algorithm>

#include "format/safetensors_header.hpp"

namespace widelane::files {

Layout read_safetensors_layout(Archive& archive, std::uint64_t size) {
  Layout layout;
  archive.append_to(layout.header, std::min<std::uint64_t>(size, kLengthBytes));
  archive.append_to(layout.header, safetensors_header_bytes(layout.header, size) - kLengthBytes);
  layout.tensors = safetensors_entries(layout.header, size);
  return layout;
}

}  // namespace widelane::files
