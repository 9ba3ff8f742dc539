#include "files/archive.hpp"

#include <algorithm>
#include <array>

#include "files/fields.hpp"
#include "format/limits.hpp"

namespace widelane::files {

std::string_view name_of(Container container) {
  constexpr std::array<std::string_view, 5> kNames{"safetensors", "npy", "npz", "shards", "folder"};
  return kNames.at(static_cast<std::size_t>(container));
}

void Archive::skip(std::uint64_t count) {
  copy(count, [](std::span<const std::byte>) {});
}

void Archive::append_to(std::string& text, std::size_t count) {
  text.resize(text.size() + count);
  read(writable_bytes_of(text).last(count));
}

void Archive::copy(std::uint64_t count, const Consumer& consume) {
  std::vector<std::byte> block;
  for (; count > 0; count -= block.size()) {
    block.resize(std::min<std::uint64_t>(count, kBlockBytes));
    read(block);
    consume(block);
  }
}

void Archive::advance_to(std::uint64_t position, std::uint64_t end) const {
  if (progress_ && end > 0) progress_(static_cast<double>(position) / static_cast<double>(end));
}

}  // namespace widelane::files
