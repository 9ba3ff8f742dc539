#include "files/pack_reader.hpp"

#include <zlib.h>

#include <algorithm>
#include <bit>
#include <new>

#include "core/dtype.hpp"
#include "files/fields.hpp"
#include "files/piece.hpp"
#include "files/shard_index.hpp"
#include "format/checksum.hpp"
#include "format/clips.hpp"
#include "format/errors.hpp"
#include "format/header.hpp"
#include "format/limits.hpp"
#include "widelane/link.hpp"

namespace widelane::files {
namespace {

void inflate_exactly(const std::string& payload, std::span<std::byte> content) {
  uLongf produced = content.size();
  uLong consumed = payload.size();
  const int result = uncompress2(reinterpret_cast<Bytef*>(content.data()), &produced,
                                 reinterpret_cast<const Bytef*>(payload.data()), &consumed);
  if (result == Z_MEM_ERROR) throw std::bad_alloc();
  if (result != Z_OK || produced != content.size() || consumed != payload.size()) {
    throw FormatError("it does not inflate to its stated size");
  }
}

}  // namespace

PackReader::PackReader(const std::filesystem::path& path) : file_(path) {
  paths_ = {path};
  const std::string preamble = file_.read(0, kPreambleBytes);
  FieldReader fields(preamble);
  if (fields.take(kPackMagic.size()) != kPackMagic) throw FormatError("this is not a pack");
  if (const std::uint32_t version = fields.u32(); version != kPackVersion) {
    throw FormatError("the pack has version " + std::to_string(version) +
                      ", and this Widelane reads version " + std::to_string(kPackVersion));
  }
  next_head();
  within(place(), [&] { read_start(); });
}

std::optional<Member> PackReader::next() {
  skip(unread_.size() + ahead_);
  extents_.clear();
  next_head();
  return within(place(), [&]() -> std::optional<Member> {
    if (head_.type == RecordType::kMember) return read_member();
    read_end();
    return std::nullopt;
  });
}

void PackReader::read(std::span<std::byte> into) {
  while (!into.empty()) {
    if (unread_.empty()) {
      next_content_head();
      decode_content();
    }
    const std::size_t count = std::min(into.size(), unread_.size());
    std::ranges::copy(unread_.first(count), into.begin());
    unread_ = unread_.subspan(count);
    into = into.subspan(count);
  }
}

void PackReader::skip(std::uint64_t count) {
  while (count > unread_.size()) {
    count -= unread_.size();
    unread_ = {};
    next_content_head();
    if (head_.content_bytes <= count) {
      count -= head_.content_bytes;
    } else {
      decode_content();
    }
  }
  unread_ = unread_.subspan(count);
}

void PackReader::read_start() {
  if (head_.type != RecordType::kStart) throw FormatError("a pack must begin with a start record");
  FieldReader fields(read_payload());
  origin_.container = static_cast<Container>(fields.u8());
  const std::uint8_t codec_number = fields.u8();
  codec_ = stored_codec(codec_number, fields.u8());
  const std::uint8_t dtype = fields.u8();
  if (dtype != kNoDType) origin_.opaque_dtype = static_cast<DType>(dtype);
  origin_.bytes = fields.u64();
  if (stores_bound(codec_)) codec_.bound = std::bit_cast<double>(fields.u64());
  if (origin_.container > Container::kShards || !is_stored_codec(codec_) ||
      (dtype != kNoDType && !is_dtype(dtype)) || !fields.rest().empty()) {
    throw FormatError("it names a container, codec or dtype that this Widelane does not know");
  }
}

Member PackReader::read_member() {
  FieldReader fields(read_payload());
  Member member{.size = fields.u64(),
                .deflated = (head_.flags & kZipDeflated) != 0,
                .utf8_name = (head_.flags & kZipUtf8Name) != 0};
  check_limit("bytes of member name", fields.rest().size(), kMaxMemberNameBytes);
  member.name = fields.rest();
  check_limit("members", ++members_, kMaxMembers);
  if (origin_.container == Container::kShards) {
    require_plain_name(member.name);
    if (!shard_names_.insert(member.name).second) {
      throw FormatError("the shard name " + in_quotes(member.name) + " is repeated");
    }
  } else if (origin_.container != Container::kNpz && members_ > 1) {
    throw FormatError("a pack of one file has a second member");
  }
  ahead_ = member.size;
  return member;
}

void PackReader::read_end() const {
  if (head_.type != RecordType::kEnd || head_.payload_bytes != 0 ||
      head_.payload_checksum != checksum({})) {
    throw FormatError("a member or the end of the pack was expected");
  }
  if (members_ == 0 && origin_.container != Container::kNpz) {
    throw FormatError("the pack has no member");
  }
  if (next_offset_ != file_.size()) {
    throw FormatError(std::to_string(file_.size() - next_offset_) +
                      " trailing bytes follow the end of the pack");
  }
}

void PackReader::next_head() {
  head_offset_ = next_offset_;
  const std::string bytes = file_.read(head_offset_, kHeadBytes);
  head_ = within(place(), [&] { return chain_.open(bytes); });
  file_.require(head_offset_ + kHeadBytes, head_.payload_bytes);
  next_offset_ += kHeadBytes + head_.payload_bytes;
  advance_to(next_offset_, file_.size());
}

void PackReader::next_content_head() {
  next_head();
  if (!head_.has_content() || head_.content_bytes > ahead_) {
    throw FormatError(place() + ": the records do not add up to their member's size");
  }
  ahead_ -= head_.content_bytes;
  extents_.push_back(extent_of(head_));
  if (codec_.is_host_driven() && (head_.flags & kLossy) != 0 && video_encoder_.empty()) {
    video_encoder_ =
        within(place(), [&] { return encoders_named_in(Frame::view(bytes_of(read_payload()))); });
  }
}

const std::string& PackReader::read_payload() {
  payload_.resize(head_.payload_bytes);
  file_.read(head_offset_ + kHeadBytes, writable_bytes_of(payload_));
  if (checksum(bytes_of(payload_)) != head_.payload_checksum) {
    throw FormatError("it is damaged: its checksum does not match");
  }
  return payload_;
}

void PackReader::decode_content() {
  within(place(), [&] {
    read_payload();
    if (head_.type == RecordType::kStored) {
      unread_ = bytes_of(payload_);
      return;
    }
    content_.resize(head_.content_bytes);
    if (head_.type == RecordType::kDeflated) {
      inflate_exactly(payload_, content_);
    } else {
      decode_frame();
    }
    unread_ = content_;
  });
}

void PackReader::decode_frame() {
  const Frame frame = Frame::view(bytes_of(payload_));
  const FrameInfo& info = frame.info();
  if (size_of(info.dtype, info.shape) != content_.size() ||
      info.codec.is_lossy() != ((head_.flags & kLossy) != 0)) {
    throw FormatError("its frame is not the one that its head describes");
  }
  decode(frame, view_of(content_, info.dtype, info.shape, (head_.flags & kFortranOrder) != 0));
  if ((head_.flags & kBigEndian) != 0) swap_byte_order(content_, info.dtype);
}

std::string PackReader::place() const {
  return "the record at offset " + std::to_string(head_offset_);
}

}  // namespace widelane::files
