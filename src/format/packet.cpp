#include "format/packet.hpp"

#include <algorithm>
#include <string>

#include "core/dtype.hpp"
#include "format/checksum.hpp"

namespace widelane {
namespace {

constexpr u8 kVersion = 1;

struct Fields {
  char magic[4] = {'W', 'L', 'N', 'V'};
  u8 version = kVersion;
  u8 zeros[5] = {};
  u16 shape[3] = {};  // The last is 0 if there are two axes.
  u64 run = 0;
  u64 number = 0;
};

void require(bool holds, const std::string& fault) {
  if (!holds) throw FormatError("the video packet is " + fault);
}

}  // namespace

Clip live_clip(DType dtype, const Shape& shape) {
  const bool fits = shape.size() == 2 || (shape.size() == 3 && shape[2] != 2);
  if (dtype == DType::kUInt8 && fits) {
    const Clips clips = clips_of({{.kind = Codec::Kind::kVideo}, dtype, shape});
    if (clips.count() == 1 && clips[0].holds_images() && clips[0].pictures == 1) return clips[0];
  }
  throw Error(
      "a live picture is uint8 [H, W, 3], [3, H, W], [H, W, 1] or [H, W], with sides of 32 to "
      "4096; got " +
      describe(dtype, shape));
}

Packet Packet::read(std::span<const std::byte> bytes) {
  Fields fields;
  if (bytes.size() < sizeof fields.magic ||
      std::memcmp(bytes.data(), fields.magic, sizeof fields.magic) != 0) {
    throw FormatError("not a video packet: it does not start with WLNV");
  }
  require(bytes.size() > sizeof fields + sizeof(u64), "truncated");
  fields = load<Fields>(bytes.data());
  require(fields.version == kVersion, "of format version " + std::to_string(fields.version) +
                                          ", and this Widelane reads version " +
                                          std::to_string(kVersion));
  const auto covered = bytes.first(bytes.size() - sizeof(u64));
  require(checksum(covered) == load<u64>(covered.data() + covered.size()),
          "damaged or truncated: its checksum does not match");
  Packet packet{Shape(fields.shape, fields.shape + (fields.shape[2] == 0 ? 2 : 3)), fields.run,
                fields.number, covered.subspan(sizeof fields)};
  try {
    const Clip clip = live_clip(DType::kUInt8, packet.shape);
    if (packet.stream.size() > clip.most_stream_bytes()) throw Error("it is too long");
  } catch (const Error& error) {
    require(false, std::string("invalid: ") + error.what());
  }
  return packet;
}

std::vector<std::byte> Packet::write() const {
  Fields fields{.run = run, .number = number};
  std::ranges::copy(shape, fields.shape);
  std::vector<std::byte> bytes(sizeof fields + stream.size() + sizeof(u64));
  store(bytes.data(), fields);
  std::ranges::copy(stream, &bytes[sizeof fields]);
  const auto covered = std::span(bytes).first(bytes.size() - sizeof(u64));
  store(&bytes[covered.size()], checksum(covered));
  return bytes;
}

}  // namespace widelane
