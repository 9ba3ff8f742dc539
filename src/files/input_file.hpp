// A regular file, open for reading at any offset.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "core/descriptor.hpp"

namespace widelane::files {

class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  [[nodiscard]] std::uint64_t size() const { return size_; }

  /// Fills `into`, or throws a FormatError if the file ends first.
  void read(std::uint64_t offset, std::span<std::byte> into) const;
  /// Reads `count` bytes into a string, which is allocated only once they are known to exist.
  [[nodiscard]] std::string read(std::uint64_t offset, std::size_t count) const;
  /// Throws a FormatError unless the file holds these bytes.
  void require(std::uint64_t offset, std::uint64_t count) const;

 private:
  std::filesystem::path path_;
  Descriptor descriptor_;
  std::uint64_t size_ = 0;
};

}  // namespace widelane::files
