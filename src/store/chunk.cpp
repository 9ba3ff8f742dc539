#include "store/chunk.hpp"

#include <algorithm>
#include <numeric>

#include "core/gpu.hpp"
#include "core/host_memory.hpp"
#include "format/checksum.hpp"
#include "link/pinned_pool.hpp"

namespace widelane::storage {
namespace {

constexpr u32 kMagic = 0x534E4C57;  // "WLNS"
constexpr u16 kVersion = 1;
constexpr std::size_t kMostNameBytes = 255;
constexpr std::size_t kSummedBytes = 128 << 10;

struct FixedHeader {
  u32 magic;
  u16 version;
  u16 name_bytes;
  u32 frames;
  u32 state;
  Label label;
};
static_assert(sizeof(FixedHeader) == Chunk::kLabelBytes);

struct FrameRow {
  u64 bytes;
  u64 is_calibrated;
};

/// The header is padded to a multiple of 256 bytes. Its last 8 are the checksum of the whole chunk.
u64 header_bytes(u64 frames, u64 name_bytes) {
  return ceil_div<u64>(sizeof(FixedHeader) + frames * sizeof(FrameRow) + name_bytes + sizeof(u64),
                       256) *
         256;
}

Bytes bytes_of(const PagedFrames::value_type& frame) {
  if (const auto* plain = std::get_if<Frame>(&frame)) return {plain->data(), plain->size()};
  return std::get<KvFrame>(frame).bytes();
}

u64 checksum_of(Bytes header, std::span<const Bytes> frames) {
  const u64 seed = checksum(header.first(header.size() - sizeof(u64)));
  u64 sum = seed;
  u64 position = 0;
  for (const Bytes frame : frames) {
    for (std::size_t at = 0; at < frame.size(); at += kSummedBytes) {
      sum +=
          checksum(frame.subspan(at, std::min(kSummedBytes, frame.size() - at)), seed, position++);
    }
  }
  return sum;
}

Buffer pageable(u64 size) {
  const auto memory = recycled_memory(size);
  return {{memory.get(), size}, memory};
}

PagedFrames::value_type frame_in(Bytes bytes, bool is_calibrated, const Buffer& buffer) {
  if (is_calibrated) return KvFrame::view(bytes, buffer.owner);
  return Frame::view(bytes, buffer.owner);
}

}  // namespace

Buffer Buffer::of(u64 size, Device destination) {
  if (size > kMostChunkBytes) throw FormatError("a chunk claims to be larger than 16 GiB");
  if (destination.is_cuda() && pinned_pool_can_spare(size)) {
    try {
      const gpu::Scope scope(destination);
      const auto block = std::make_shared<PinnedBlock>(size);
      return {{block->data(), size}, block};
    } catch (const OutOfPinnedMemory&) {
      // Another reader took the pinned memory after the check above, or the system's limit on
      // pinning is below our cap.
      return pageable(size);
    }
  }
  return pageable(size);
}

Chunk::Chunk(const Label& label, std::string model_name, PagedFrames frames, u32 state)
    : label_(label), model_name_(std::move(model_name)), frames_(std::move(frames)), state_(state) {
  model_name_.resize(std::min(model_name_.size(), kMostNameBytes));
  size_ = header_bytes(frames_.size(), model_name_.size());
  for (const auto& frame : frames_) size_ += bytes_of(frame).size();
  if (size_ > kMostChunkBytes)
    throw Error("a chunk is larger than 16 GiB: choose fewer chunk_tokens");
}

std::optional<Label> Chunk::label_of(Bytes start) {
  if (start.size() < sizeof(FixedHeader) || load<FixedHeader>(start.data()).magic != kMagic)
    return {};
  return load<FixedHeader>(start.data()).label;
}

ChunkPtr Chunk::parse(const Buffer& buffer, Id id) {
  const Bytes bytes = buffer.bytes;
  if (!label_of(bytes)) throw FormatError("it is not a chunk");
  const auto start = load<FixedHeader>(bytes.data());
  if (start.label.id() != id) throw FormatError("it is another chunk");
  const u64 length = header_bytes(start.frames, start.name_bytes);
  if (start.version != kVersion || length > bytes.size() || start.state > start.frames) {
    throw FormatError("its header is damaged");
  }
  const auto row_of = [&](std::size_t i) {
    return load<FrameRow>(&bytes[sizeof(FixedHeader) + i * sizeof(FrameRow)]);
  };
  std::vector<Bytes> parts;
  Bytes rest = bytes.subspan(length);
  for (u32 i = 0; i < start.frames; ++i) {
    if (row_of(i).bytes > rest.size()) throw FormatError("it is truncated");
    parts.push_back(rest.first(row_of(i).bytes));
    rest = rest.subspan(parts.back().size());
  }
  if (!rest.empty() ||
      checksum_of(bytes.first(length), parts) != load<u64>(&bytes[length - sizeof(u64)])) {
    throw FormatError("its checksum does not match");
  }
  PagedFrames frames;
  for (u32 i = 0; i < start.frames; ++i)
    frames.push_back(frame_in(parts[i], row_of(i).is_calibrated != 0, buffer));
  const auto* name =
      reinterpret_cast<const char*>(&bytes[sizeof(FixedHeader) + start.frames * sizeof(FrameRow)]);
  return std::make_shared<Chunk>(start.label, std::string(name, start.name_bytes),
                                 std::move(frames), start.state);
}

bool Chunk::is_pinned() const {
  return std::ranges::any_of(
      frames_, [](const auto& frame) { return pinned_pool_holds(bytes_of(frame).data()); });
}

ChunkPtr Chunk::pageable_copy() const {
  const Buffer buffer = pageable(size_);
  PagedFrames frames;
  for (std::byte* next = buffer.bytes.data(); const auto& frame : frames_) {
    const Bytes bytes = bytes_of(frame);
    std::ranges::copy(bytes, next);
    frames.push_back(
        frame_in({next, bytes.size()}, std::holds_alternative<KvFrame>(frame), buffer));
    next += bytes.size();
  }
  return std::make_shared<Chunk>(label_, model_name_, std::move(frames), state_);
}

const std::vector<std::byte>& Chunk::header() const {
  std::call_once(once_, [&] {
    header_.resize(header_bytes(frames_.size(), model_name_.size()));
    store(header_.data(), FixedHeader{kMagic, kVersion, static_cast<u16>(model_name_.size()),
                                      static_cast<u32>(frames_.size()), state_, label_});
    std::byte* next = &header_[sizeof(FixedHeader)];
    std::vector<Bytes> parts;
    for (const auto& frame : frames_) {
      store(next, FrameRow{parts.emplace_back(bytes_of(frame)).size(), frame.index()});
      next += sizeof(FrameRow);
    }
    std::ranges::copy(std::as_bytes(std::span(model_name_)), next);
    store(&header_[header_.size() - sizeof(u64)], checksum_of(header_, parts));
  });
  return header_;
}

u64 Chunk::checksum() const { return load<u64>(&header()[header().size() - sizeof(u64)]); }

std::vector<Bytes> Chunk::pieces() const {
  std::vector<Bytes> all{header()};
  for (const auto& frame : frames_) all.push_back(bytes_of(frame));
  return all;
}

}  // namespace widelane::storage
