#include "files/pack_record.hpp"

#include "files/fields.hpp"
#include "format/checksum.hpp"
#include "format/limits.hpp"

namespace widelane::files {
namespace {

bool keeps_the_rules(const RecordHead& head) {
  if (head.type > RecordType::kFrame || head.payload_bytes > kMaxPayloadBytes) return false;
  if (head.has_content() != (head.content_bytes > 0)) return false;
  if (head.content_bytes > kMaxPieceBytes) return false;
  if (head.type == RecordType::kStored && head.payload_bytes != head.content_bytes) return false;
  unsigned known_flags = 0;
  if (head.type == RecordType::kMember) known_flags = kZipDeflated | kZipUtf8Name;
  if (head.type == RecordType::kFrame) known_flags = kLossy | kBigEndian | kFortranOrder;
  return (head.flags & ~known_flags) == 0;
}

}  // namespace

HeadChain::HeadChain(std::uint32_t version) : last_(checksum(bytes_of(pack_preamble(version)))) {}

std::string HeadChain::seal(const RecordHead& head) {
  FieldWriter fields;
  fields.u8(static_cast<std::uint8_t>(head.type)).u8(head.flags);
  fields.u32(head.payload_bytes).u32(head.content_bytes).u64(head.payload_checksum);
  const std::uint64_t sum = extend(fields.bytes());
  return fields.u64(sum).str();
}

RecordHead HeadChain::open(std::string_view bytes) {
  FieldReader fields(bytes);
  const RecordHead head{.type = static_cast<RecordType>(fields.u8()),
                        .flags = fields.u8(),
                        .payload_bytes = fields.u32(),
                        .content_bytes = fields.u32(),
                        .payload_checksum = fields.u64()};
  if (fields.u64() != extend(bytes_of(bytes.substr(0, kHeadBytes - 8)))) {
    throw FormatError("it is damaged or out of place: its head's checksum does not match");
  }
  if (!keeps_the_rules(head)) throw FormatError("its type, flags or sizes are not allowed");
  return head;
}

std::uint64_t HeadChain::extend(std::span<const std::byte> fields) {
  last_ = checksum(fields, last_);
  return last_;
}

std::string record_at(std::uint64_t head_offset) {
  return "the record at offset " + std::to_string(head_offset);
}

Extent extent_of(const RecordHead& head) {
  return {.content_bytes = static_cast<std::uint32_t>(head.content_bytes),
          .packed_bytes = static_cast<std::uint32_t>(kHeadBytes + head.payload_bytes),
          .lossy = head.type == RecordType::kFrame && (head.flags & kLossy) != 0};
}

std::string pack_preamble(std::uint32_t version) {
  return FieldWriter().text(kPackMagic).u32(version).str();
}

}  // namespace widelane::files
