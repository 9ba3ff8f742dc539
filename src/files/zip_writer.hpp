// Writes an npz as numpy does: zip64 local headers, and every member dated 1 January 1980.
#pragma once

#include <zlib.h>

#include <cstdint>
#include <vector>

#include "files/archive.hpp"
#include "files/fields.hpp"
#include "files/output_file.hpp"

namespace widelane::files {

class ZipWriter {
 public:
  explicit ZipWriter(OutputFile& output);
  ZipWriter(const ZipWriter&) = delete;
  ZipWriter& operator=(const ZipWriter&) = delete;
  ~ZipWriter();

  /// Copies the current member of `source`, none of which has been read.
  void add(const Member& member, Archive& source);
  /// Writes the directory.
  void finish();

 private:
  struct Written {
    std::uint64_t offset = 0;
    std::uint64_t bytes = 0;
    uLong crc = 0;
  };

  [[nodiscard]] FieldWriter shared_fields(const Member& member, const Written& written) const;
  [[nodiscard]] FieldWriter local_header(const Member& member, const Written& written) const;
  void add_to_directory(const Member& member, const Written& written);
  void deflate_out(std::span<const std::byte> bytes, int flush);

  OutputFile& output_;
  z_stream stream_{};
  std::vector<std::byte> deflated_;
  FieldWriter directory_;
  std::uint64_t entries_ = 0;
};

}  // namespace widelane::files
