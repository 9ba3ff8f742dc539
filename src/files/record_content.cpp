#include "files/record_content.hpp"

#include <zlib.h>

#include <new>

#include "files/piece.hpp"
#include "format/checksum.hpp"
#include "widelane/link.hpp"

namespace widelane::files {
namespace {

void inflate_exactly(std::span<const std::byte> payload, std::span<std::byte> content) {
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

void read_payload(const InputFile& pack, std::uint64_t head_offset, const RecordHead& head,
                  std::span<std::byte> payload) {
  pack.read(head_offset + kHeadBytes, payload);
  if (checksum(payload) != head.payload_checksum) {
    throw FormatError("it is damaged: its checksum does not match");
  }
}

Frame frame_in(const RecordHead& head, std::span<const std::byte> payload) {
  Frame frame = Frame::view(payload);
  const FrameInfo& info = frame.info();
  if (size_of(info.dtype, info.shape) != head.content_bytes ||
      info.codec.is_lossy() != ((head.flags & kLossy) != 0)) {
    throw FormatError("its frame is not the one that its head describes");
  }
  return frame;
}

std::span<const std::byte> content_of(const RecordHead& head, std::span<const std::byte> payload,
                                      std::vector<std::byte>& buffer) {
  if (head.type == RecordType::kStored) return payload;
  buffer.resize(head.content_bytes);
  if (head.type == RecordType::kDeflated) {
    inflate_exactly(payload, buffer);
    return buffer;
  }
  const Frame frame = frame_in(head, payload);
  const FrameInfo& info = frame.info();
  decode(frame, view_of(buffer, info.dtype, info.shape, (head.flags & kFortranOrder) != 0));
  if ((head.flags & kBigEndian) != 0) swap_byte_order(buffer, info.dtype);
  return buffer;
}

}  // namespace widelane::files
