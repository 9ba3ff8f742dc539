// Calibrated frames between a GPU and the host. Copies overlap with all else, but a large product
// fills the GPU and shares it with nothing. So between two products, a decoder runs one section's
// entropy coding, which is bound by latency, beside the other's pass over the cache. An encoder
// loses by that: the pass tends to start first, and crowds the coder's blocks onto a few SMs.
#include <algorithm>
#include <utility>

#include "codec/calibrated/by_video.hpp"
#include "codec/calibrated/kernels.hpp"
#include "codec/calibrated/products.hpp"
#include "link/kv.hpp"
#include "link/kv_workspace.hpp"
#include "link/pinned_pool.hpp"
#include "link/port.hpp"

namespace widelane {
namespace {

using calibrated::Binding;
using calibrated::BoundGroup;
using calibrated::Section;

/// A frame in pinned memory whose size is not known until it is done.
class GrowingFrame {
 public:
  GrowingFrame(u64 used, u64 expected) : used_(used), room_(used + expected), block_(room_) {}

  /// Waits for the copies under way if the bytes have to move.
  std::byte* extend(u64 bytes, Port& port) {
    if (used_ + bytes > room_) {
      port.join();
      gpu::synchronize(port.caller());
      room_ = (used_ + bytes) * 3 / 2;
      PinnedBlock larger(room_);
      std::memcpy(larger.data(), block_.data(), used_);
      block_ = std::move(larger);
    }
    return block_.data() + std::exchange(used_, used_ + bytes);
  }
  [[nodiscard]] std::span<std::byte> bytes() const { return {block_.data(), used_}; }

  KvFrame finish() {
    const auto whole = bytes();
    block_.shrink(used_);
    return KvFrame::view(whole, std::make_shared<PinnedBlock>(std::move(block_)));
  }

 private:
  u64 used_;
  u64 room_;
  PinnedBlock block_;
};

/// A quarter of a bit for each level, and a margin for text unlike the calibration's.
u64 expected_bytes(const Binding& binding, const calibrated::Draft& draft) {
  u64 quarter_bits = 0;
  for (const BoundGroup& group : binding.groups) {
    for (const u8 level : group.levels) quarter_bits += level + 4;
  }
  return quarter_bits * binding.tokens / 32 + draft.layout.exact_chunk() * u64{160} +
         calibrated::exact_tokens(draft.sinks).bytes(binding.exact_row_bytes);
}

/// `chunk` is the chunk of exact tokens, in memory that the GPU can reach.
void queue_exact(const Binding& binding, const KvWorkspace& workspace, const ExactTokens& exact,
                 std::byte* chunk, Direction direction, Stream stream) {
  for (std::size_t i = 0; i < binding.groups.size(); ++i) {
    calibrated::queue_exact(
        workspace.groups[i], reinterpret_cast<const u32*>(chunk) + 1, exact.tokens.size(),
        chunk + exact.rows_at() + exact.tokens.size() * binding.groups[i].exact_before, direction,
        stream);
  }
}

void queue_analysis(const Section& section, Stream stream) {
  queue_features(section, Direction::kEncode, stream);
  queue_rope(section, Direction::kEncode, stream);
  multiply_on_gpu(weighting(section), stream);
  multiply_on_gpu(calibrated::analysis<u16>(section), stream);
  queue_quantising(section, stream);
}

void queue_synthesis(const Section& section, const KvWorkspace::Streams& streams, Port& port) {
  queue_features(section, Direction::kDecode, streams.cache);
  port.follow(streams.coder, streams.cache);
  multiply_on_gpu(synthesis(section), streams.coder);
  port.follow(streams.cache, streams.coder);
  queue_rope(section, Direction::kDecode, streams.cache);
}

// Both writers return once every token has been judged. `index` is in pinned memory.

void write_by_rans(const KvWorkspace& workspace, u64 seed, IndexEntry* index, GrowingFrame& frame,
                   Port& port) {
  const auto send = [&](u32 k) {
    const Section& done = workspace.sections[k];
    const std::span entries(index + done.first_chunk, done.chunks());
    gpu::synchronize(port.filled(k));
    const u64 begin = frame.bytes().size();
    const u64 bytes = entries.back().end;
    gpu::copy(frame.extend(bytes, port), workspace.packed(k), bytes, port.copy());
    for (IndexEntry& entry : entries) entry.end += begin;
  };
  const u32 count = workspace.sections.size();
  for (u32 k = 0; k < count; ++k) {
    const Section& section = workspace.sections[k];
    const Stream stream = workspace.streams(port, k).coder;
    queue_analysis(section, stream);
    queue_encoding(section, workspace.slots(k), stream);
    // A copy needs its length on the host, so it is queued as late as can be.
    if (k >= workspace.turns()) send(k - workspace.turns());
    port.follow(stream, port.copy());
    queue_packing(section, workspace.slots(k),
                  {workspace.packed(k), index + section.first_chunk, 0, seed}, stream);
    gpu::record(port.filled(k), stream);
  }
  for (u32 k = count - workspace.turns(); k < count; ++k) send(k);
}

void write_by_video(const KvWorkspace& workspace, u64 seed, IndexEntry* index, GrowingFrame& frame,
                    Port& port) {
  for (const Section& section : workspace.sections) {
    const Stream stream = workspace.streams(port, 0).coder;
    queue_analysis(section, stream);
    const std::vector<std::byte> chunk = encode_by_video(section, port.device(), stream);
    std::ranges::copy(chunk, frame.extend(chunk.size(), port));
    index[section.first_chunk] = {frame.bytes().size(), checksum(chunk, seed, section.first_chunk)};
  }
}

void read_by_rans(const KvWorkspace& workspace, u32 k, const KvFrame::State& frame, Port& port) {
  const Section& section = workspace.sections[k];
  const Stream coder = workspace.streams(port, k).coder;
  const u64 begin = frame.start_of(section.first_chunk);
  if (k >= kRingSlots) gpu::wait(port.copy(), port.emptied(k));
  gpu::copy(workspace.packed(k), &frame.bytes[begin],
            frame.start_of(section.first_chunk + section.chunks()) - begin, port.copy());
  port.follow(coder, port.copy());
  queue_decoding(
      section,
      {workspace.packed(k), workspace.index() + section.first_chunk, begin, frame.layout.seed},
      &port.mailbox().status, coder);
  gpu::record(port.emptied(k), coder);
}

void read_by_video(const KvWorkspace& workspace, u32 k, const KvFrame::State& frame, Port& port) {
  const auto [coder, cache] = workspace.streams(port, k);
  port.follow(coder, cache);
  const Status status = decode_by_video(workspace.sections[k], frame, port.device(), coder);
  if (status != Status::kOk) port.mailbox().status = status;
}

}  // namespace

KvFrame encode_kv_to_host(const Binding& binding, const calibrated::Draft& draft, Stream stream) {
  const gpu::Scope scope(binding.device);
  const KvLayout& layout = draft.layout;
  KvWorkspace workspace(binding, draft.header, draft.sinks, nullptr, stream);
  GrowingFrame frame(layout.index_end(), expected_bytes(binding, draft));
  const u64 index_bytes = u64{layout.exact_chunk()} * sizeof(IndexEntry);
  const PinnedBlock reports(index_bytes + binding.tokens + 1);
  auto* index = reinterpret_cast<IndexEntry*>(reports.data());
  const std::span unfit(reinterpret_cast<u8*>(reports.data() + index_bytes), binding.tokens);
  std::ranges::fill(unfit, 0);
  Port port(binding.device, stream);
  workspace.start(port, unfit.data());
  const auto write = draft.header.coder == KvCoder::kVideo ? write_by_video : write_by_rans;
  write(workspace, layout.seed, index, frame, port);

  const ExactTokens exact = calibrated::exact_tokens(unfit);
  std::byte* chunk = frame.extend(exact.bytes(binding.exact_row_bytes), port);
  exact.write_list(chunk);
  queue_exact(binding, workspace, exact, chunk, Direction::kEncode, port.work(0));
  std::ranges::copy(draft.written, frame.bytes().begin());
  std::memcpy(frame.bytes().data() + layout.entry_at(0), index, index_bytes);
  port.finish();
  exact.seal(frame.bytes(), layout, binding.exact_row_bytes);
  return frame.finish();
}

void decode_kv_from_host(const Binding& binding, const KvFrame::State& frame, Stream stream) {
  const gpu::Scope scope(binding.device);
  KvWorkspace workspace(binding, frame.header, {}, &frame, stream);
  const auto stored = frame.chunk(frame.layout.exact_chunk());
  const gpu::Memory chunk = gpu::allocate(stored.size(), binding.device, stream);
  Port port(binding.device, stream);
  workspace.start(port, nullptr);

  const auto read = frame.header.coder == KvCoder::kVideo ? read_by_video : read_by_rans;
  for (u32 k = 0; k < workspace.sections.size(); ++k) {
    read(workspace, k, frame, port);
    queue_synthesis(workspace.sections[k], workspace.streams(port, k), port);
  }
  const ExactTokens exact = ExactTokens::read(frame, binding.exact_row_bytes);
  gpu::copy(chunk.get(), stored.data(), stored.size(), port.copy());
  for (u32 turn = 0; turn < workspace.turns(); ++turn) {
    port.follow(port.copy(), workspace.streams(port, turn).cache);
  }
  queue_exact(binding, workspace, exact, chunk.get(), Direction::kDecode, port.copy());
  port.finish();
}

}  // namespace widelane
