#include "files/zip_reader.hpp"

#include <algorithm>
#include <new>
#include <utility>

#include "files/detect.hpp"
#include "format/errors.hpp"
#include "format/limits.hpp"

namespace widelane::files {

ZipReader::ZipReader(const std::filesystem::path& path) : file_(path), directory_(file_) {
  origin_ = {.container = Container::kNpz, .bytes = file_.size()};
  paths_ = {path};
  if (inflateInit2(&stream_, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
}

ZipReader::~ZipReader() { inflateEnd(&stream_); }

std::optional<Member> ZipReader::next() {
  std::optional<ZipEntry> entry = directory_.next();
  if (!entry) return std::nullopt;
  entry_ = std::move(*entry);
  // torch.save writes a zip file too.
  if (entry_.member.name.ends_with("/data.pkl")) refuse_pickle();
  crc_ = 0;
  inflateReset(&stream_);
  stream_.avail_in = 0;
  if (entry_.member.size == 0) within(in_quotes(entry_.member.name), [&] { check_end(); });
  return entry_.member;
}

void ZipReader::read(std::span<std::byte> into) {
  while (!into.empty()) {
    // zlib counts in 32 bits.
    const std::span<std::byte> block = into.first(std::min(into.size(), kBlockBytes));
    if (!entry_.member.deflated) {
      take_data(block);
    } else if (inflate_into(block) != block.size()) {
      throw FormatError("it inflates to less than its stated size");
    }
    crc_ = crc32_z(crc_, reinterpret_cast<const Bytef*>(block.data()), block.size());
    into = into.subspan(block.size());
    entry_.member.size -= block.size();
    if (entry_.member.size == 0) check_end();
  }
}

void ZipReader::take_data(std::span<std::byte> into) {
  file_.read(entry_.data_offset, into);
  entry_.data_offset += into.size();
  entry_.data_bytes -= into.size();
  advance_to(entry_.data_offset, file_.size());
}

std::size_t ZipReader::inflate_into(std::span<std::byte> into) {
  constexpr std::uint64_t kInputBytes = std::uint64_t{64} << 10;
  stream_.next_out = reinterpret_cast<Bytef*>(into.data());
  stream_.avail_out = static_cast<uInt>(into.size());
  while (stream_.avail_out > 0) {
    if (stream_.avail_in == 0) {
      deflated_.resize(std::min(entry_.data_bytes, kInputBytes));
      take_data(deflated_);
      stream_.next_in = reinterpret_cast<Bytef*>(deflated_.data());
      stream_.avail_in = static_cast<uInt>(deflated_.size());
    }
    const int result = inflate(&stream_, Z_NO_FLUSH);
    if (result == Z_STREAM_END) break;
    if (result == Z_MEM_ERROR) throw std::bad_alloc();
    if (result != Z_OK) throw FormatError("its deflated data is damaged");
  }
  return into.size() - stream_.avail_out;
}

void ZipReader::check_end() {
  std::byte surplus{};
  if (entry_.member.deflated && inflate_into({&surplus, 1}) != 0) {
    throw FormatError("it inflates to more than its stated size");
  }
  if (crc_ != entry_.crc) throw FormatError("it is damaged: its CRC checksum does not match");
}

}  // namespace widelane::files
