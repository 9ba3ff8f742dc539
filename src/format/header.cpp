#include "format/header.hpp"

#include <array>
#include <bit>
#include <cmath>
#include <string>

#include "core/dtype.hpp"
#include "format/checksum.hpp"
#include "format/clips.hpp"
#include "format/codec_traits.hpp"

namespace widelane {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::array<u8, 4> kMagic{'W', 'L', 'N', 'F'};
constexpr u8 kLastAxis = 255;
enum Field : u8 { kVersion = kVersionAt, kQuads, kCodec, kBits, kDType, kRank, kAxis, kShape };

bool is_for_lone_tensors(Codec::Kind kind) { return traits_of(kind).coder_for != nullptr; }

bool has_parameter(const Codec& codec, Parameter parameter) {
  return traits_of(codec.kind).parameter == parameter;
}

FrameInfo read_fields(std::span<const u8> bytes) {
  if (!is_for_lone_tensors(Codec::Kind{bytes[kCodec]}) || !is_dtype(bytes[kDType])) {
    throw Error("codec number " + std::to_string(bytes[kCodec]) + " with dtype number " +
                std::to_string(bytes[kDType]) + " is unknown; a newer Widelane may read it");
  }
  FrameInfo info{stored_codec(bytes[kCodec], bytes[kBits]), static_cast<DType>(bytes[kDType]),
                 Shape(bytes[kRank]), bytes[kVersion]};
  info.codec.channel_axis = bytes[kAxis] == kLastAxis ? -1 : bytes[kAxis];
  std::size_t at = kShape;
  for (std::int64_t& size : info.shape) {
    for (int shift = 0;; shift += 7) {
      if (at >= bytes.size() || shift > 49) throw Error("its shape runs past its end");
      size |= std::int64_t{bytes[at] & 0x7F} << shift;
      if (bytes[at++] < 0x80) break;
    }
  }
  if (has_parameter(info.codec, Parameter::kBound)) {
    if (at + sizeof(double) > bytes.size()) throw Error("its bound runs past its end");
    info.codec.bound = load<double>(&bytes[at]);
  }
  size_of(info.dtype, info.shape);
  info.codec = settle_codec(info.codec, info.dtype, info.shape);
  return info;
}

}  // namespace

u8 stored_amount(const Codec& codec) {
  return static_cast<u8>(has_parameter(codec, Parameter::kQp) ? codec.qp : codec.bits);
}

Codec stored_codec(u8 kind, u8 amount) {
  Codec codec{Codec::Kind{kind}};
  if (has_parameter(codec, Parameter::kQp)) {
    codec.qp = amount;
  } else {
    codec.bits = amount;  // Where a codec takes no bits, check_parameters() refuses all but 0.
  }
  return codec;
}

u8 stored_number(const Codec& codec) { return static_cast<u8>(codec.kind); }

bool stores_bound(const Codec& codec) { return codec.kind == Codec::Kind::kBounded; }

bool is_stored_codec(const Codec& codec) {
  if (codec.kind == Codec::Kind::kFixed) return codec.bits >= 2 && codec.bits <= 8;
  if (codec.kind == Codec::Kind::kVideo) return codec.qp <= kMostQp;
  if (codec.kind == Codec::Kind::kBounded)
    return codec.bits == 0 && std::isfinite(codec.bound) && !std::signbit(codec.bound);
  return codec.kind <= Codec::Kind::kLossless && codec.bits == 0;
}

Codec for_lone_tensors(Codec codec) {
  if (!codec.needs_context()) return codec;
  throw Error(codec.spec() +
              " codes a model's KV cache, and needs its profile and token ids: use dump_cache in "
              "widelane.transformers, or encode_kv in C++");
}

Codec settle_codec(Codec codec, DType dtype, const Shape& shape) {
  codec = for_lone_tensors(codec);
  if (codec.is_auto()) codec.kind = Codec::Kind::kLossless;
  if (!is_for_lone_tensors(codec.kind)) throw Error("unknown kind of codec");
  const CodecTraits& traits = traits_of(codec.kind);
  check_parameters(codec);
  codec.bound = std::abs(codec.bound);  // A bound of -0 is stored as +0.
  if (!traits.dtypes.contains(dtype)) {
    throw Error(codec.spec() + " takes " + std::string(traits.dtypes.description) + ", not " +
                std::string(name_of(dtype)) + "; use lossless for it");
  }
  const int rank = static_cast<int>(shape.size());
  if (codec.channel_axis == -1) return codec;
  if (codec.channel_axis < -rank || codec.channel_axis >= rank) {
    throw Error("channel axis " + std::to_string(codec.channel_axis) + " is not an axis of " +
                describe(dtype, shape));
  }
  if (codec.channel_axis < 0) codec.channel_axis += rank;
  if (codec.channel_axis == rank - 1 || !traits.uses_channel_axis) codec.channel_axis = -1;
  return codec;
}

Coder coder_of(const FrameInfo& info) {
  const auto coder_for = traits_of(info.codec.kind).coder_for;
  if (coder_for == nullptr) throw Error("no frame has the codec " + info.codec.spec());
  const Coder coder = coder_for(info.dtype);
  return coder == Coder::kFloat8 && info.version == 1 ? Coder::kPlanes : coder;
}

Header write_header(const FrameInfo& info) {
  std::array<u8, sizeof(Header::quads)> bytes{kMagic[0], kMagic[1], kMagic[2], kMagic[3]};
  bytes[kVersion] = coder_of(info) == Coder::kFloat8 ? 2 : 1;
  bytes[kCodec] = static_cast<u8>(info.codec.kind);
  bytes[kBits] = stored_amount(info.codec);
  bytes[kDType] = static_cast<u8>(info.dtype);
  bytes[kRank] = static_cast<u8>(info.shape.size());
  bytes[kAxis] = static_cast<u8>(info.codec.channel_axis);
  u32 at = kShape;
  for (std::int64_t size : info.shape) {
    for (; size >= 0x80; size >>= 7) bytes[at++] = static_cast<u8>(size | 0x80);
    bytes[at++] = static_cast<u8>(size);
  }
  if (has_parameter(info.codec, Parameter::kBound)) {
    store(&bytes[at], info.codec.bound);
    at += sizeof(double);
  }
  Header header{};
  header.bytes = pad16<u32>(at + sizeof(u64));
  bytes[kQuads] = static_cast<u8>(header.bytes / sizeof(Quad));
  const std::size_t covered = header.bytes - sizeof(u64);
  header.checksum = checksum(std::as_bytes(std::span(bytes).first(covered)));
  store(&bytes[covered], header.checksum);
  std::memcpy(header.quads, bytes.data(), bytes.size());
  return header;
}

FrameInfo read_header(std::span<const std::byte> bytes) {
  const std::span data(reinterpret_cast<const u8*>(bytes.data()), bytes.size());
  const std::string_view magic(reinterpret_cast<const char*>(data.data()),
                               lesser(data.size(), kMagic.size()));
  if (magic == "WLNK") {
    throw FormatError("this is a calibrated frame: decode_kv restores it, given its profile");
  }
  if (magic == "WLNC") {
    throw FormatError(
        "this is a dumped cache: widelane.transformers.load_cache restores it, given its model and "
        "any profile that it was coded with");
  }
  for (std::size_t i = 0; i < magic.size(); ++i) {
    if (data[i] != kMagic[i])
      throw FormatError("not a Widelane frame: it does not start with WLNF");
  }
  if (data.size() > kVersion && (data[kVersion] == 0 || data[kVersion] > kFrameVersion)) {
    throw FormatError("the frame has format version " + std::to_string(data[kVersion]) +
                      ", and this Widelane reads versions 1 to " + std::to_string(kFrameVersion));
  }
  if (data.size() <= kQuads || data.size() < data[kQuads] * sizeof(Quad)) {
    throw FormatError("the frame is truncated: its " + std::to_string(data.size()) +
                      " bytes end inside the header");
  }
  const std::size_t length = data[kQuads] * sizeof(Quad);
  const std::size_t covered = length - sizeof(u64);
  if (length < 2 * sizeof(Quad) || checksum(bytes.first(covered)) != load<u64>(&data[covered])) {
    throw FormatError("the frame's header is damaged: its checksum does not match");
  }
  try {
    FrameInfo info = read_fields(data.first(covered));
    const Header expected = write_header(info);
    if (expected.bytes != length || std::memcmp(expected.quads, data.data(), length) != 0) {
      throw Error("it is not in its shortest form");
    }
    return info;
  } catch (const Error& error) {
    throw FormatError(std::string("the frame's header is invalid: ") + error.what());
  }
}

}  // namespace widelane
