// A zip file's central directory, read an entry at a time. It alone gives sizes and checksums,
// so data descriptors need no reading.
#pragma once

#include <cstdint>
#include <optional>

#include "files/archive.hpp"
#include "files/input_file.hpp"

namespace widelane::files {

struct ZipEntry {
  Member member;
  std::uint64_t data_offset = 0;
  std::uint64_t data_bytes = 0;
  std::uint32_t crc = 0;
};

class ZipDirectory {
 public:
  explicit ZipDirectory(const InputFile& file);

  /// Returns the next entry, after checking that its data lies inside the file.
  std::optional<ZipEntry> next();

 private:
  void locate_data(ZipEntry& entry, std::uint64_t local_offset);

  const InputFile& file_;
  std::uint64_t entries_left_ = 0;
  std::uint64_t offset_ = 0;
  std::uint64_t end_ = 0;
  /// Bytes before the directory that no entry has claimed yet.
  std::uint64_t unclaimed_ = 0;
};

}  // namespace widelane::files
