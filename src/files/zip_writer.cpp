#include "files/zip_writer.hpp"

#include <algorithm>
#include <new>

#include "files/zip_records.hpp"
#include "format/limits.hpp"

namespace widelane::files {
namespace {

constexpr std::uint16_t kZip64Version = 45;
constexpr std::uint16_t kMadeOnUnix = 3 << 8;
constexpr std::uint16_t kFirstDate = (1 << 5) | 1;

std::uint64_t narrow(std::uint64_t value) { return std::min(value, zip::kWide32); }

}  // namespace

ZipWriter::ZipWriter(OutputFile& output) : output_(output), deflated_(kBlockBytes) {
  if (deflateInit2(&stream_, Z_DEFAULT_COMPRESSION, Z_DEFLATED, -MAX_WBITS, 8,
                   Z_DEFAULT_STRATEGY) != Z_OK) {
    throw std::bad_alloc();
  }
}

ZipWriter::~ZipWriter() { deflateEnd(&stream_); }

void ZipWriter::add(const Member& member, Archive& source) {
  Written written{.offset = output_.size()};
  output_.write(local_header(member, written).bytes());
  const std::uint64_t start = output_.size();
  source.copy(member.size, [&](std::span<const std::byte> block) {
    written.crc = crc32_z(written.crc, reinterpret_cast<const Bytef*>(block.data()), block.size());
    if (member.deflated) {
      deflate_out(block, Z_NO_FLUSH);
    } else {
      output_.write(block);
    }
  });
  if (member.deflated) {
    deflate_out({}, Z_FINISH);
    deflateReset(&stream_);
  }
  written.bytes = output_.size() - start;

  // Some npz readers look only at local headers, so the sizes are patched into the header. Only an
  // output that cannot be rewritten, such as a pipe, gets a data descriptor.
  if (output_.can_rewrite()) {
    output_.rewrite(written.offset, local_header(member, written).bytes());
  } else {
    FieldWriter descriptor;
    descriptor.u32(zip::kDescriptorSignature).u32(written.crc).u64(written.bytes).u64(member.size);
    output_.write(descriptor.bytes());
  }
  add_to_directory(member, written);
}

void ZipWriter::finish() {
  const std::uint64_t offset = output_.size();
  const std::uint64_t bytes = directory_.str().size();
  output_.write(directory_.bytes());

  FieldWriter end;
  if (entries_ >= zip::kWide16 || offset >= zip::kWide32 || bytes >= zip::kWide32) {
    end.u32(zip::kEnd64Signature).u64(zip::kEnd64Bytes - 12).u16(kZip64Version).u16(kZip64Version);
    end.u32(0).u32(0).u64(entries_).u64(entries_).u64(bytes).u64(offset);
    end.u32(zip::kLocatorSignature).u32(0).u64(offset + bytes).u32(1);
  }
  const std::uint64_t count = std::min(entries_, zip::kWide16);
  end.u32(zip::kEndSignature).u16(0).u16(0).u16(count).u16(count);
  end.u32(narrow(bytes)).u32(narrow(offset)).u16(0);
  output_.write(end.bytes());
}

/// The fields that a member's local and central headers share, from "version needed" to the CRC.
FieldWriter ZipWriter::shared_fields(const Member& member, const Written& written) const {
  const unsigned flags =
      (member.utf8_name ? zip::kUtf8Name : 0U) | (output_.can_rewrite() ? 0U : zip::kHasDescriptor);
  FieldWriter fields;
  fields.u16(kZip64Version).u16(flags).u16(member.deflated ? zip::kDeflated : zip::kStored);
  fields.u16(0).u16(kFirstDate).u32(written.crc);
  return fields;
}

FieldWriter ZipWriter::local_header(const Member& member, const Written& written) const {
  FieldWriter header;
  header.u32(zip::kLocalSignature).text(shared_fields(member, written).str());
  header.u32(zip::kWide32).u32(zip::kWide32).u16(member.name.size()).u16(20).text(member.name);
  header.u16(zip::kZip64Extra).u16(16).u64(member.size).u64(written.bytes);
  return header;
}

void ZipWriter::add_to_directory(const Member& member, const Written& written) {
  FieldWriter wide;
  for (const std::uint64_t value : {member.size, written.bytes, written.offset}) {
    if (value >= zip::kWide32) wide.u64(value);
  }
  FieldWriter extra;
  if (!wide.str().empty()) extra.u16(zip::kZip64Extra).u16(wide.str().size()).text(wide.str());
  const std::uint32_t mode = member.name.ends_with('/') ? 040700 : 0600;

  directory_.u32(zip::kEntrySignature).u16(kMadeOnUnix | kZip64Version);
  directory_.text(shared_fields(member, written).str());
  directory_.u32(narrow(written.bytes)).u32(narrow(member.size));
  directory_.u16(member.name.size()).u16(extra.str().size()).u16(0).u16(0).u16(0);
  directory_.u32(mode << 16).u32(narrow(written.offset)).text(member.name).text(extra.str());
  ++entries_;
}

void ZipWriter::deflate_out(std::span<const std::byte> bytes, int flush) {
  stream_.next_in = reinterpret_cast<const Bytef*>(bytes.data());
  stream_.avail_in = static_cast<uInt>(bytes.size());
  do {
    stream_.next_out = reinterpret_cast<Bytef*>(deflated_.data());
    stream_.avail_out = static_cast<uInt>(deflated_.size());
    deflate(&stream_, flush);
    output_.write(std::span(deflated_).first(deflated_.size() - stream_.avail_out));
  } while (stream_.avail_out == 0);
}

}  // namespace widelane::files
