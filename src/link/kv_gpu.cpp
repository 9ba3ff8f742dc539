// Calibrated frames between a GPU and the host. Sections take turns on a few streams, each with
// its own buffers, so that one's copy and entropy coding hide behind the others' products.
#include <algorithm>
#include <utility>

#include "codec/calibrated/kernels.hpp"
#include "link/kv.hpp"
#include "link/pinned_pool.hpp"
#include "link/port.hpp"
#include "link/tuning.hpp"

namespace widelane {
namespace {

using calibrated::Binding;
using calibrated::BoundGroup;
using calibrated::Section;

/// Hands out the parts of one allocation, before it is made.
class Parts {
 public:
  u64 take(u64 bytes) { return std::exchange(total_, total_ + ceil_div<u64>(bytes, 256) * 256); }
  [[nodiscard]] u64 total() const { return greater<u64>(total_, 1); }

 private:
  u64 total_ = 0;
};

/// What a call has on the GPU. A Port that is declared after it waits before it is freed.
class Workspace {
 public:
  /// `frame` is null for an encoder.
  Workspace(const Binding& binding, const KvHeader& header, std::span<const u8> sinks,
            const KvFrame::State* frame, Stream stream)
      : binding_(binding) {
    const u64 ids = stage(std::span(header.ids));
    const u64 positions = stage(std::span(header.positions));
    const u64 marks = stage(sinks);
    std::vector<std::pair<u64, u64>> lists;
    for (const BoundGroup& group : binding.groups) {
      const u64 planes = stage(std::span(group.planes));
      lists.emplace_back(planes, stage(std::span(group.levels)));
    }
    if (frame != nullptr) {
      const u64 start = frame->layout.entry_at(0);
      index_ = stage(frame->bytes.subspan(start, frame->layout.index_end() - start));
    }
    staged_bytes_ = parts_.total();
    plan_buffers(frame);
    memory_ = gpu::allocate(parts_.total(), binding.device, stream);

    for (std::size_t i = 0; i < binding.groups.size(); ++i) {
      Section& whole = groups.emplace_back(binding.groups[i].whole);
      whole.ids = at<u32>(ids);
      whole.positions = at<u32>(positions);
      whole.sinks = at<u8>(marks);
      whole.planes = at<calibrated::Plane>(lists[i].first);
      whole.levels = at<u8>(lists[i].second);
    }
    staging_ = PinnedBlock(staged_bytes_);
    for (const auto& [offset, bytes] : staged_) std::ranges::copy(bytes, staging_.data() + offset);
  }

  /// Fills `sections`, and forks the port.
  void start(Port& port, u8* unfit) {
    for (std::size_t i = 0; i < groups.size(); ++i) {
      groups[i].unfit = unfit;
      profile_.push_back(binding_.profile->place(binding_.groups[i].index, binding_.device,
                                                 port.lasting(), groups[i]));
      for (Section section : cut(groups[i], link_tuning.kv_section)) {
        const Buffers& own = buffers_[sections.size() % turns()];
        section.rows = at<std::byte>(own.rows);
        section.weighted = at<std::byte>(own.packed);
        section.factors = at<std::byte>(own.factors);
        section.token_levels = at<std::int8_t>(own.token_levels);
        sections.push_back(section);
      }
    }
    gpu::copy(memory_.get(), staging_.data(), staged_bytes_, port.caller());
    port.fork();
  }

  /// Section k works on stream k % turns().
  [[nodiscard]] u32 turns() const { return static_cast<u32>(buffers_.size()); }
  [[nodiscard]] std::byte* packed(u32 k) const { return at<std::byte>(buffers_[k % turns()].packed); }
  [[nodiscard]] u32* lengths(u32 k) const { return at<u32>(buffers_[k % turns()].lengths); }
  [[nodiscard]] IndexEntry* index() const { return at<IndexEntry>(index_); }

  std::vector<Section> groups;
  std::vector<Section> sections;

 private:
  struct Buffers {
    u64 rows, packed, factors, token_levels, lengths;
  };

  template <class T>
  u64 stage(std::span<const T> values) {
    return staged_.emplace_back(parts_.take(values.size_bytes()), std::as_bytes(values)).first;
  }
  template <class T>
  [[nodiscard]] T* at(u64 offset) const {
    return reinterpret_cast<T*>(memory_.get() + offset);
  }

  void plan_buffers(const KvFrame::State* frame) {
    Buffers most{};
    u32 count = 0;
    for (const BoundGroup& group : binding_.groups) {
      for (const Section& s : cut(group.whole, link_tuning.kv_section)) {
        u64 rows = u64{s.tokens} * s.values() * sizeof(u16);
        if (frame == nullptr) rows = greater(rows, u64{s.chunks()} * s.slot_bytes());
        const u64 packed = frame == nullptr ? greater(rows, u64{s.tokens} * s.basis_columns() * sizeof(u16))
                                            : frame->start_of(s.first_chunk + s.chunks()) -
                                                  frame->start_of(s.first_chunk);
        most = {greater(most.rows, rows), greater(most.packed, packed),
                greater(most.factors, u64{s.tokens} * s.width() * sizeof(u16)),
                greater<u64>(most.token_levels, s.tokens),
                greater(most.lengths, s.chunks() * sizeof(u32))};
        ++count;
      }
    }
    for (u32 turn = 0; turn < lesser(count, link_tuning.kv_streams); ++turn) {
      buffers_.push_back({parts_.take(most.rows), parts_.take(most.packed),
                          parts_.take(most.factors), parts_.take(most.token_levels),
                          parts_.take(most.lengths)});
    }
  }

  const Binding& binding_;
  Parts parts_;
  std::vector<std::pair<u64, std::span<const std::byte>>> staged_;
  u64 staged_bytes_ = 0;
  u64 index_ = 0;
  std::vector<Buffers> buffers_;
  std::vector<std::shared_ptr<const void>> profile_;
  PinnedBlock staging_;
  gpu::Memory memory_;
};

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
void queue_exact(const Binding& binding, const Workspace& workspace, const ExactTokens& exact,
                 std::byte* chunk, Direction direction, Stream stream) {
  for (std::size_t i = 0; i < binding.groups.size(); ++i) {
    calibrated::queue_exact(
        workspace.groups[i], reinterpret_cast<const u32*>(chunk) + 1, exact.tokens.size(),
        chunk + exact.rows_at() + exact.tokens.size() * binding.groups[i].exact_before, direction,
        stream);
  }
}

}  // namespace

KvFrame encode_kv_to_host(const Binding& binding, const calibrated::Draft& draft, Stream stream) {
  const gpu::Scope scope(binding.device);
  const KvLayout& layout = draft.layout;
  Workspace workspace(binding, draft.header, draft.sinks, nullptr, stream);
  GrowingFrame frame(layout.index_end(), expected_bytes(binding, draft));
  const u64 index_bytes = u64{layout.exact_chunk()} * sizeof(IndexEntry);
  const PinnedBlock reports(index_bytes + binding.tokens + 1);
  auto* index = reinterpret_cast<IndexEntry*>(reports.data());
  const std::span unfit(reinterpret_cast<u8*>(reports.data() + index_bytes), binding.tokens);
  std::ranges::fill(unfit, 0);
  Port port(binding.device, stream);
  workspace.start(port, unfit.data());

  // A section's copy is queued when its length has arrived, just before its buffers' next use.
  const u32 count = workspace.sections.size();
  const u32 turns = workspace.turns();
  for (u32 k = 0; k < count + turns && count > 0; ++k) {
    const u32 turn = k % turns;
    if (k >= turns) {
      const Section& done = workspace.sections[k - turns];
      const std::span entries(index + done.first_chunk, done.chunks());
      gpu::synchronize(port.filled(turn));
      const u64 begin = frame.bytes().size();
      const u64 bytes = entries.back().end;
      gpu::copy(frame.extend(bytes, port), workspace.packed(k), bytes, port.work(turn));
      for (IndexEntry& entry : entries) entry.end += begin;
    }
    if (k >= count) continue;
    const Section& section = workspace.sections[k];
    queue_encoding(section, workspace.lengths(k),
                   {workspace.packed(k), index + section.first_chunk, 0, layout.seed},
                   port.work(turn));
    gpu::record(port.filled(turn), port.work(turn));
  }

  const ExactTokens exact = calibrated::exact_tokens(unfit);
  std::byte* chunk = frame.extend(exact.bytes(binding.exact_row_bytes), port);
  exact.write_list(chunk);
  queue_exact(binding, workspace, exact, chunk, Direction::kEncode, port.copy());
  std::ranges::copy(draft.written, frame.bytes().begin());
  std::memcpy(frame.bytes().data() + layout.entry_at(0), index, index_bytes);
  port.finish();
  exact.seal(frame.bytes(), layout, binding.exact_row_bytes);
  return frame.finish();
}

void decode_kv_from_host(const Binding& binding, const KvFrame::State& frame, Stream stream) {
  const gpu::Scope scope(binding.device);
  Workspace workspace(binding, frame.header, {}, &frame, stream);
  const auto stored = frame.chunk(frame.layout.exact_chunk());
  const gpu::Memory chunk = gpu::allocate(stored.size(), binding.device, stream);
  Port port(binding.device, stream);
  workspace.start(port, nullptr);

  for (u32 k = 0; k < workspace.sections.size(); ++k) {
    const Section& section = workspace.sections[k];
    const Stream work = port.work(k % workspace.turns());
    const u64 begin = frame.start_of(section.first_chunk);
    gpu::copy(workspace.packed(k), &frame.bytes[begin],
              frame.start_of(section.first_chunk + section.chunks()) - begin, work);
    queue_decoding(
        section,
        {workspace.packed(k), workspace.index() + section.first_chunk, begin, frame.layout.seed},
        &port.mailbox().status, work);
  }
  const ExactTokens exact = ExactTokens::read(frame, binding.exact_row_bytes);
  gpu::copy(chunk.get(), stored.data(), stored.size(), port.copy());
  for (u32 turn = 0; turn < workspace.turns(); ++turn) {
    gpu::wait(port.copy(), port.mark(port.work(turn)));
  }
  queue_exact(binding, workspace, exact, chunk.get(), Direction::kDecode, port.copy());
  port.finish();
}

}  // namespace widelane
