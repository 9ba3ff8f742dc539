// The members of an npz, inflated as they are read.
#pragma once

#include <zlib.h>

#include "files/archive.hpp"
#include "files/input_file.hpp"
#include "files/zip_directory.hpp"

namespace widelane::files {

class ZipReader : public Archive {
 public:
  explicit ZipReader(const std::filesystem::path& path);
  ~ZipReader() override;

  std::optional<Member> next() override;
  /// Checks the member's CRC along with its last byte.
  void read(std::span<std::byte> into) override;

 private:
  void take_data(std::span<std::byte> into);
  /// Returns how much of `into` was filled before the stream ended.
  std::size_t inflate_into(std::span<std::byte> into);
  void check_end();

  InputFile file_;
  ZipDirectory directory_;
  /// The current entry. Its offset advances and its sizes count down as it is read.
  ZipEntry entry_;
  uLong crc_ = 0;
  z_stream stream_{};
  std::vector<std::byte> deflated_;
};

}  // namespace widelane::files
