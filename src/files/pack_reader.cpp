#include "files/pack_reader.hpp"

#include <algorithm>
#include <bit>

#include "core/dtype.hpp"
#include "files/fields.hpp"
#include "files/model_folder.hpp"
#include "files/record_content.hpp"
#include "files/shard_index.hpp"
#include "format/checksum.hpp"
#include "format/clips.hpp"
#include "format/errors.hpp"
#include "format/header.hpp"
#include "format/limits.hpp"

namespace widelane::files {
namespace {

std::uint32_t read_version(const InputFile& file) {
  const std::string preamble = file.read(0, kPreambleBytes);
  FieldReader fields(preamble);
  if (fields.take(kPackMagic.size()) != kPackMagic) throw FormatError("this is not a pack");
  const std::uint32_t version = fields.u32();
  if (version == 0 || version > kPackVersion) {
    throw FormatError("the pack has version " + std::to_string(version) +
                      ", and this Widelane reads versions 1 to " + std::to_string(kPackVersion));
  }
  return version;
}

}  // namespace

PackReader::PackReader(const std::filesystem::path& path)
    : file_(path), version_(read_version(file_)), chain_(version_) {
  paths_ = {path};
  next_head();
  within(place(), [&] { read_start(); });
}

std::optional<Member> PackReader::next() {
  skip(unread_.size() + ahead_);
  records_.clear();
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
  const Container last = version_ == 1 ? Container::kShards : Container::kFolder;
  if (origin_.container > last || !is_stored_codec(codec_) ||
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
  if (origin_.container == Container::kShards || origin_.container == Container::kFolder) {
    if (origin_.container == Container::kShards) {
      require_plain_name(member.name);
    } else {
      require_path_in_folder(member.name);
    }
    if (!file_names_.insert(member.name).second) {
      throw FormatError("the file name " + in_quotes(member.name) + " is repeated");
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
  const std::uint64_t start = records_.empty() ? 0 : records_.back().content_end;
  records_.push_back({head_, head_offset_, start + head_.content_bytes});
  if (codec_.is_host_driven() && (head_.flags & kLossy) != 0 && video_encoder_.empty()) {
    video_encoder_ =
        within(place(), [&] { return encoders_named_in(Frame::view(bytes_of(read_payload()))); });
  }
}

const std::string& PackReader::read_payload() {
  payload_.resize(head_.payload_bytes);
  files::read_payload(file_, head_offset_, head_, writable_bytes_of(payload_));
  return payload_;
}

void PackReader::decode_content() {
  unread_ = within(place(), [&] { return content_of(head_, bytes_of(read_payload()), content_); });
}

}  // namespace widelane::files
