#include "codec/calibrated/outliers.hpp"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "codec/calibrated/arithmetic.hpp"
#include "codec/calibrated/kernels.hpp"
#include "core/gpu.hpp"

namespace widelane::calibrated {
namespace {

constexpr Codec kFixed{.kind = Codec::Kind::kFixed, .bits = 8};
/// A group has a frame for each so many of its tokens, which bounds the memory for coding them.
constexpr u64 kFrameTokens = 2048;

u64 list_bytes(std::span<const u32> tokens) {
  return pad16<u64>(sizeof(u32) + tokens.size_bytes());
}

void write_list(std::span<const u32> tokens, std::byte* to) {
  std::fill_n(to, list_bytes(tokens), std::byte{});
  store(to, static_cast<u32>(tokens.size()));
  for (const u32 token : tokens) store(to += sizeof(u32), token);
}

void require(bool holds) {
  if (holds) return;
  throw FormatError(
      "the calibrated frame is invalid: its outliers are out of order, or do not fill their chunk");
}

/// `bytes` has 16 or more.
std::vector<u32> read_list(std::span<const std::byte> bytes, u32 frame_tokens) {
  const std::byte* from = bytes.data();
  const u32 count = load<u32>(from);
  require(count < bytes.size() / sizeof(u32));
  std::vector<u32> tokens(count);
  for (u32& token : tokens) token = load<u32>(from += sizeof(u32));
  require(std::ranges::adjacent_find(tokens, std::greater_equal()) == tokens.end() &&
          (count == 0 || tokens.back() < frame_tokens));
  return tokens;
}

u64 frame_bytes(DType dtype, u64 tokens, u32 values) {
  return tokens == 0 ? 0
                     : max_frame_bytes(kFixed, dtype, {static_cast<std::int64_t>(tokens), values});
}

/// Some tokens of one group, on their way between the cache and dense rows.
struct TokenRows {
  const Binding& binding;
  const Section& group;
  std::span<const u32> tokens;
  /// The same tokens in the chunk's list, where a GPU can read them.
  const std::byte* listed;

  void copy(std::byte* rows, Direction direction, Stream stream) const {
    if (binding.device.is_cuda()) {
      return queue_exact(group, reinterpret_cast<const u32*>(listed), tokens.size(), rows,
                         direction, stream);
    }
    const u64 size = size_of(binding.dtype);
    for (const u32 token : tokens) {
      for (u32 column = 0; column < group.values(); ++column, rows += size) {
        std::byte* cached = place_of(group, token, column);
        if (direction == Direction::kEncode) {
          std::memcpy(rows, cached, size);
        } else {
          std::memcpy(cached, rows, size);
        }
      }
    }
  }

  void code(std::span<std::byte> frame, Direction direction, Status* status, Stream stream) const {
    TensorView rows{nullptr, binding.dtype, {std::ssize(tokens), group.values()}, binding.device};
    const u64 bytes = pad16<u64>(size_of(rows.dtype, rows.shape));
    std::vector<std::byte> on_host;
    std::vector<gpu::Memory> on_gpu;
    const auto allocate = [&](u64 size) {
      return on_gpu.emplace_back(gpu::allocate(size, binding.device, stream)).get();
    };
    // The frame's size, which is known already, is written behind the rows.
    std::span<std::byte> workspace;
    if (binding.device.is_cuda()) {
      rows.data = allocate(bytes + sizeof(std::int64_t));
      const u64 needed = workspace_bytes({&rows, 1}, kFixed);
      workspace = {allocate(needed), needed};
    } else {
      on_host.resize(bytes + sizeof(std::int64_t));
      rows.data = on_host.data();
    }
    auto* dense = static_cast<std::byte*>(rows.data);
    if (direction == Direction::kEncode) {
      copy(dense, direction, stream);
      encode_into({&rows, 1}, kFixed, {&frame, 1}, reinterpret_cast<std::int64_t*>(dense + bytes),
                  workspace, stream);
    } else {
      const std::span<const std::byte> stored = frame;
      decode_into({&stored, 1}, kFixed, {&rows, 1}, status, workspace, stream);
      copy(dense, direction, stream);
    }
  }
};

}  // namespace

Outliers::Outliers(const Binding& binding, std::vector<u32> exact, std::vector<u32> fixed)
    : binding_(&binding), exact_(std::move(exact)), fixed_(std::move(fixed)) {}

Outliers Outliers::read(const Binding& binding, const KvFrame::State& frame) {
  if (!frame.is_intact(frame.layout.outlier_chunk())) {
    throw FormatError(
        "the calibrated frame is damaged: the checksum of its outliers does not match");
  }
  const auto chunk = frame.chunk(frame.layout.outlier_chunk());
  Outliers found(binding, read_list(chunk, binding.tokens), {});
  if (frame.header.version > 1 && found.fixed_list_at() < chunk.size()) {
    found.fixed_ = read_list(chunk.subspan(found.fixed_list_at()), binding.tokens);
  }
  require(found.bytes() == chunk.size());
  return found;
}

u64 Outliers::rows_at(std::size_t place) const {
  const auto before = std::span(binding_->frame_values).first(place);
  return list_bytes(exact_) + exact_.size() * std::accumulate(before.begin(), before.end(), u64{}) *
                                  size_of(binding_->dtype);
}

u64 Outliers::fixed_list_at() const { return pad16(rows_at(binding_->frame_values.size())); }

u64 Outliers::frames_at(std::size_t place) const {
  if (fixed_.empty()) return fixed_list_at();
  u64 at = fixed_list_at() + list_bytes(fixed_);
  for (const u32 values : std::span(binding_->frame_values).first(place)) {
    at += fixed_.size() / kFrameTokens * frame_bytes(binding_->dtype, kFrameTokens, values) +
          frame_bytes(binding_->dtype, fixed_.size() % kFrameTokens, values);
  }
  return at;
}

void Outliers::write_lists(std::byte* chunk) const {
  write_list(exact_, chunk);
  std::fill(chunk + rows_at(binding_->frame_values.size()), chunk + fixed_list_at(), std::byte{});
  if (!fixed_.empty()) write_list(fixed_, chunk + fixed_list_at());
}

void Outliers::seal(std::span<std::byte> frame, const KvLayout& layout) const {
  const u32 number = layout.outlier_chunk();
  store(&frame[layout.entry_at(number)],
        IndexEntry{frame.size(), checksum(frame.last(bytes()), layout.seed, number)});
}

void Outliers::encode(std::span<const Section> groups, std::byte* chunk, Stream stream) const {
  run(groups, chunk, Direction::kEncode, nullptr, stream);
}

void Outliers::decode(std::span<const Section> groups, const std::byte* chunk, Status* status,
                      Stream stream) const {
  run(groups, const_cast<std::byte*>(chunk), Direction::kDecode, status, stream);
}

void Outliers::run(std::span<const Section> groups, std::byte* chunk, Direction direction,
                   Status* status, Stream stream) const {
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const u32 place = binding_->groups[i].place;
    TokenRows{*binding_, groups[i], exact_, chunk + sizeof(u32)}.copy(chunk + rows_at(place),
                                                                      direction, stream);
    std::byte* frame = chunk + frames_at(place);
    for (u64 first = 0; first < fixed_.size(); first += kFrameTokens) {
      const auto tokens =
          std::span(fixed_).subspan(first, lesser(kFrameTokens, fixed_.size() - first));
      const u64 size = frame_bytes(binding_->dtype, tokens.size(), groups[i].values());
      TokenRows{*binding_, groups[i], tokens, chunk + fixed_list_at() + sizeof(u32) * (1 + first)}
          .code({std::exchange(frame, frame + size), size}, direction, status, stream);
    }
  }
}

}  // namespace widelane::calibrated
