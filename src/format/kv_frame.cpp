#include "format/kv_frame.hpp"

#include <bit>
#include <cmath>
#include <string>
#include <utility>

#include "format/checksum.hpp"

namespace widelane {
namespace {

struct Fields {
  char magic[4] = {'W', 'L', 'N', 'K'};
  u8 version = kKvFrameVersion;
  u8 dtype = 0;
  KvCoder coder = KvCoder::kRans;
  u8 zero = 0;
  u64 profile = 0;
  float step = 0;
  u32 tokens = 0;
  u32 groups = 0;
  u32 runs = 0;

  [[nodiscard]] u64 header_bytes() const {
    return pad16(sizeof(Fields) + 8 * (u64{groups} + runs) + 4 * u64{tokens} + sizeof(u64));
  }
};

/// A run of consecutive positions.
struct Run {
  u32 first;
  u32 count;
};

/// The smallest chunk: it holds 32 rANS states, the tokens' levels and the count of words.
constexpr u64 kLeastChunkBytes = 144;
constexpr u64 kMostChunkBytes = 5 * u64{kMaxChunkCoefficients};

template <class T>
std::vector<T> take(const std::byte*& from, std::size_t count) {
  std::vector<T> values(count);
  for (T& value : values) value = load<T>(std::exchange(from, from + sizeof(T)));
  return values;
}

template <class T>
void put(std::byte*& to, const std::vector<T>& values) {
  for (const T& value : values) store(std::exchange(to, to + sizeof(T)), value);
}

void require(bool holds, const char* fault) {
  if (!holds) throw FormatError(std::string("the calibrated frame is ") + fault);
}

Fields read_fields(std::span<const std::byte> bytes) {
  Fields fields;
  if (bytes.size() < sizeof fields.magic ||
      std::memcmp(bytes.data(), fields.magic, sizeof fields.magic) != 0) {
    throw FormatError("not a calibrated frame: it does not start with WLNK");
  }
  require(bytes.size() >= sizeof fields, "truncated inside its header");
  fields = load<Fields>(bytes.data());
  if (fields.version < 1 || fields.version > kKvFrameVersion) {
    throw FormatError("the calibrated frame has format version " + std::to_string(fields.version) +
                      ", and this Widelane reads versions 1 to " + std::to_string(kKvFrameVersion));
  }
  require(bytes.size() >= fields.header_bytes(), "truncated or damaged: its header runs past it");
  const auto covered = bytes.first(fields.header_bytes() - sizeof(u64));
  require(checksum(covered) == load<u64>(covered.data() + covered.size()),
          "damaged: its header's checksum does not match");
  const auto dtype = static_cast<DType>(fields.dtype);
  require(dtype >= DType::kFloat16 && dtype <= DType::kFloat32 && std::isnormal(fields.step) &&
              fields.step > 0 && fields.tokens <= kMaxKvTokens && fields.groups <= kMaxGroups &&
              fields.coder <= KvCoder::kVideo,
          "invalid: a field of its header is out of range");
  return fields;
}

/// Version 1 derives a chunk's tokens from the rank, and later versions store them.
void read_chunk_tokens(const Fields& fields, KvHeader::Group& group) {
  const bool by_video = fields.coder == KvCoder::kVideo;
  if (fields.version == 1) {
    require(group.chunk_tokens == 0, "invalid: a group has an impossible rank");
    group.chunk_tokens =
        by_video ? kVideoChunkTokens : std::bit_floor(greater(16384U / group.rank, 1U));
  }
  require(by_video ? group.chunk_tokens == kVideoChunkTokens
                   : group.chunk_tokens > 0 &&
                         u32{group.chunk_tokens} * group.rank <= kMaxChunkCoefficients,
          "invalid: a group's chunks have an impossible number of tokens");
}

KvHeader read_kv_header(const Fields& fields, const std::byte* from) {
  KvHeader header{static_cast<DType>(fields.dtype), fields.profile, fields.step, fields.coder,
                  fields.version};
  header.groups = take<KvHeader::Group>(from, fields.groups);
  u64 chunks = 0;
  for (KvHeader::Group& group : header.groups) {
    require(group.rank > 0 && group.rank <= kMaxGroupValues && group.rank % kComponentBlock == 0 &&
                (&group == header.groups.data() || group.index > (&group - 1)->index),
            "invalid: its groups are out of order, or have an impossible rank");
    read_chunk_tokens(fields, group);
    chunks += ceil_div<u32>(fields.tokens, group.chunk_tokens);
  }
  require(chunks < INT32_MAX, "invalid: it has too many chunks");
  header.positions.reserve(fields.tokens);
  for (const Run& run : take<Run>(from, fields.runs)) {
    require(u64{run.first} + run.count <= kMaxKvTokens &&
                header.positions.size() + run.count <= fields.tokens,
            "invalid: its positions are out of range");
    for (u32 i = 0; i < run.count; ++i) header.positions.push_back(run.first + i);
  }
  require(header.positions.size() == fields.tokens, "invalid: a token has no position");
  header.ids = take<u32>(from, fields.tokens);
  return header;
}

void walk_index(const KvFrame::State& frame) {
  require(frame.bytes.size() >= frame.layout.index_end(), "truncated inside its index");
  u64 start = frame.layout.index_end();
  for (u32 chunk = 0; chunk <= frame.layout.outlier_chunk(); ++chunk) {
    const u64 end = frame.entry(chunk).end;
    require(end > start && end % sizeof(Quad) == 0 &&
                (chunk == frame.layout.outlier_chunk() || frame.header.coder == KvCoder::kVideo ||
                 (end - start >= kLeastChunkBytes && end - start <= kMostChunkBytes)),
            "damaged: its index gives a chunk an impossible length");
    start = end;
  }
  require(start <= frame.bytes.size(), "truncated: its chunks run past its end");
  require(start == frame.bytes.size(), "followed by bytes that are not part of it");
}

}  // namespace

std::vector<u32> KvHeader::first_chunks() const {
  std::vector<u32> firsts{0};
  for (const Group& group : groups) {
    firsts.push_back(firsts.back() + ceil_div<u32>(tokens(), group.chunk_tokens));
  }
  return firsts;
}

std::vector<std::byte> KvHeader::write() const {
  std::vector<Run> runs;
  for (const u32 position : positions) {
    if (runs.empty() || runs.back().first + runs.back().count != position) {
      runs.push_back({position, 0});
    }
    ++runs.back().count;
  }
  const Fields fields{.dtype = static_cast<u8>(dtype),
                      .coder = coder,
                      .profile = profile,
                      .step = step,
                      .tokens = tokens(),
                      .groups = static_cast<u32>(groups.size()),
                      .runs = static_cast<u32>(runs.size())};
  std::vector<std::byte> bytes(fields.header_bytes());
  store(bytes.data(), fields);
  std::byte* to = bytes.data() + sizeof fields;
  put(to, groups);
  put(to, runs);
  put(to, ids);
  const auto covered = std::span(bytes).first(bytes.size() - sizeof(u64));
  store(covered.data() + covered.size(), checksum(covered));
  return bytes;
}

KvLayout KvLayout::of(const KvHeader& header, std::span<const std::byte> written) {
  return {written.size(), load<u64>(written.last(sizeof(u64)).data()), header.first_chunks()};
}

bool KvFrame::State::is_intact(u32 number) const {
  return checksum(chunk(number), layout.seed, number) == entry(number).checksum;
}

KvFrame KvFrame::view(std::span<const std::byte> bytes, std::shared_ptr<const void> owner) {
  const Fields fields = read_fields(bytes);
  KvHeader header = read_kv_header(fields, bytes.data() + sizeof fields);
  KvLayout layout = KvLayout::of(header, bytes.first(fields.header_bytes()));
  KvFrame frame;
  frame.state_ =
      std::make_shared<State>(State{std::move(header), std::move(layout), bytes, std::move(owner)});
  walk_index(*frame.state_);
  return frame;
}

std::span<const std::byte> KvFrame::bytes() const { return state_->bytes; }
DType KvFrame::dtype() const { return state_->header.dtype; }
std::int64_t KvFrame::tokens() const { return state_->header.tokens(); }
std::uint64_t KvFrame::profile() const { return state_->header.profile; }

}  // namespace widelane
