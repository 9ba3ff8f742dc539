#include "files/zip_directory.hpp"

#include <algorithm>
#include <initializer_list>
#include <string>

#include "files/fields.hpp"
#include "files/zip_records.hpp"
#include "format/errors.hpp"
#include "format/limits.hpp"

namespace widelane::files {
namespace {

/// Deflate spends at least two bits on 258 bytes.
constexpr std::uint64_t kMaxDeflateRatio = 1032;

[[noreturn]] void fail_directory() { throw FormatError("the zip directory is damaged"); }

/// The end record is followed only by a comment of up to 64 KiB.
std::uint64_t find_end_record(const InputFile& file) {
  const std::uint64_t start = file.size() - std::min(file.size(), zip::kEndBytes + zip::kWide16);
  const std::string tail = file.read(start, file.size() - start);
  for (std::size_t end = tail.size(); end >= zip::kEndBytes; --end) {
    FieldReader fields(std::string_view(tail).substr(end - zip::kEndBytes));
    if (fields.u32() != zip::kEndSignature) continue;
    fields.take(16);
    if (fields.u16() <= tail.size() - end) return start + end - zip::kEndBytes;
  }
  throw FormatError("the npz is truncated: it has no zip directory at its end");
}

/// Replaces the values that overflowed their fields with those in the zip64 extra field.
void widen(std::string_view extra, std::initializer_list<std::uint64_t*> values) {
  for (FieldReader blocks(extra); blocks.rest().size() >= 4;) {
    const std::uint16_t id = blocks.u16();
    FieldReader block(blocks.take(blocks.u16()));
    if (id != zip::kZip64Extra) continue;
    for (std::uint64_t* value : values) {
      if (*value == zip::kWide32) *value = block.u64();
    }
    return;
  }
}

void check_supported(const ZipEntry& entry, std::uint16_t flags, std::uint16_t method) {
  if ((flags & zip::kEncrypted) != 0) throw FormatError("it is encrypted");
  if (method != zip::kStored && method != zip::kDeflated) {
    throw FormatError("zip method " + std::to_string(method) + " is neither stored nor deflated");
  }
  const std::uint64_t size = entry.member.size;
  if (entry.member.deflated ? size / kMaxDeflateRatio > entry.data_bytes
                            : size != entry.data_bytes) {
    throw FormatError("its size of " + std::to_string(size) + " bytes disagrees with the " +
                      std::to_string(entry.data_bytes) + " in the zip file");
  }
}

}  // namespace

ZipDirectory::ZipDirectory(const InputFile& file) : file_(file) {
  const std::uint64_t end_offset = find_end_record(file);
  const std::string end_record = file.read(end_offset, zip::kEndBytes);
  FieldReader fields(end_record);
  fields.take(10);
  entries_left_ = fields.u16();
  std::uint64_t bytes = fields.u32();
  offset_ = fields.u32();
  end_ = end_offset;

  if (end_offset >= zip::kLocatorBytes) {
    const std::string locator = file.read(end_offset - zip::kLocatorBytes, zip::kLocatorBytes);
    fields = FieldReader(locator);
    if (fields.u32() == zip::kLocatorSignature) {
      fields.take(4);
      end_ = fields.u64();
      const std::string wide_record = file.read(end_, zip::kEnd64Bytes);
      fields = FieldReader(wide_record);
      if (fields.u32() != zip::kEnd64Signature) fail_directory();
      fields.take(28);
      entries_left_ = fields.u64();
      bytes = fields.u64();
      offset_ = fields.u64();
    }
  }
  check_limit("members", entries_left_, kMaxMembers);
  if (offset_ > end_ || bytes != end_ - offset_) fail_directory();
  unclaimed_ = offset_;
}

std::optional<ZipEntry> ZipDirectory::next() {
  if ((entries_left_ == 0) != (offset_ == end_)) fail_directory();
  if (entries_left_ == 0) return std::nullopt;
  --entries_left_;

  const std::string fixed = file_.read(offset_, zip::kEntryBytes);
  FieldReader fields(fixed);
  if (fields.u32() != zip::kEntrySignature) fail_directory();
  fields.take(4);  // Versions.
  const std::uint16_t flags = fields.u16();
  const std::uint16_t method = fields.u16();
  fields.take(4);  // Time and date.
  ZipEntry entry;
  entry.crc = fields.u32();
  entry.data_bytes = fields.u32();
  entry.member.size = fields.u32();
  const std::size_t name_bytes = fields.u16();
  const std::size_t extra_bytes = fields.u16();
  const std::size_t comment_bytes = fields.u16();
  fields.take(8);  // Disk and attributes.
  std::uint64_t local_offset = fields.u32();

  check_limit("bytes of member name", name_bytes, kMaxMemberNameBytes);
  const std::string variable = file_.read(offset_ + zip::kEntryBytes, name_bytes + extra_bytes);
  offset_ += zip::kEntryBytes + variable.size() + comment_bytes;
  entry.member.name = variable.substr(0, name_bytes);
  entry.member.deflated = method == zip::kDeflated;
  entry.member.utf8_name = (flags & zip::kUtf8Name) != 0;
  within(in_quotes(entry.member.name), [&] {
    widen(std::string_view(variable).substr(name_bytes),
          {&entry.member.size, &entry.data_bytes, &local_offset});
    check_supported(entry, flags, method);
    locate_data(entry, local_offset);
  });
  entry.member.zipped_bytes = entry.data_bytes;
  return entry;
}

void ZipDirectory::locate_data(ZipEntry& entry, std::uint64_t local_offset) {
  const std::string& name = entry.member.name;
  const std::string local = file_.read(local_offset, zip::kLocalBytes + name.size());
  FieldReader fields(local);
  const std::uint32_t signature = fields.u32();
  fields.take(22);
  const std::size_t name_bytes = fields.u16();
  const std::size_t extra_bytes = fields.u16();
  if (signature != zip::kLocalSignature || name_bytes != name.size() || fields.rest() != name) {
    throw FormatError("its local header disagrees with the zip directory");
  }
  entry.data_offset = local_offset + local.size() + extra_bytes;
  file_.require(entry.data_offset, entry.data_bytes);

  // Refuse overlapping entries, with which a small file (a zip bomb) could take any time to read.
  const std::uint64_t claimed = local.size() + entry.data_bytes;
  if (claimed > unclaimed_) throw FormatError("it overlaps another member");
  unclaimed_ -= claimed;
}

}  // namespace widelane::files
