#include "link/kv_workspace.hpp"

#include <algorithm>
#include <utility>

#include "link/tuning.hpp"

namespace widelane {

using calibrated::BoundGroup;
using calibrated::Section;

KvWorkspace::KvWorkspace(const calibrated::Binding& binding, const KvHeader& header,
                         std::span<const u8> sinks, const KvFrame::State* frame, Stream stream)
    : binding_(binding) {
  std::vector<std::pair<u64, std::span<const std::byte>>> staged;
  const auto stage = [&](const auto& values) {
    const auto bytes = std::as_bytes(std::span(values));
    return staged.emplace_back(take(bytes.size()), bytes).first;
  };
  const u64 ids = stage(header.ids);
  const u64 positions = stage(header.positions);
  const u64 marks = stage(sinks);
  std::vector<std::pair<u64, u64>> lists;
  for (const BoundGroup& group : binding.groups) {
    const u64 planes = stage(group.planes);
    lists.emplace_back(planes, stage(group.levels));
  }
  if (frame != nullptr) {
    const u64 start = frame->layout.entry_at(0);
    index_ = stage(frame->bytes.subspan(start, frame->layout.index_end() - start));
  }
  staged_bytes_ = bytes_;
  plan_buffers(frame);
  memory_ = gpu::allocate(bytes_, binding.device, stream);

  for (std::size_t i = 0; i < binding.groups.size(); ++i) {
    Section& whole = groups.emplace_back(binding.groups[i].whole);
    whole.ids = at<u32>(ids);
    whole.positions = at<u32>(positions);
    whole.sinks = at<u8>(marks);
    whole.planes = at<calibrated::Plane>(lists[i].first);
    whole.levels = at<u8>(lists[i].second);
  }
  staging_ = PinnedBlock(staged_bytes_);
  for (const auto& [offset, bytes] : staged) std::ranges::copy(bytes, staging_.data() + offset);
}

void KvWorkspace::start(Port& port, u8* unfit) {
  for (std::size_t i = 0; i < groups.size(); ++i) {
    groups[i].unfit = unfit;
    profile_.push_back(binding_.profile->place(binding_.groups[i].index, binding_.device,
                                               port.lasting(), groups[i]));
    for (Section section : cut(groups[i], link_tuning.kv_section)) {
      const Buffers& own = buffers_[sections.size() % turns()];
      section.rows = at<std::byte>(own.rows);
      section.factors = at<std::byte>(own.factors);
      section.weighted = at<std::byte>(own.weighted);
      section.token_levels = at<std::int8_t>(own.token_levels);
      sections.push_back(section);
    }
  }
  gpu::copy(memory_.get(), staging_.data(), staged_bytes_, port.caller());
  port.fork();
}

KvWorkspace::Streams KvWorkspace::streams(Port& port, u32 k) const {
  const u32 turn = k % turns();
  return {port.work(turn), port.work(turns() == 1 ? 1 : turn)};
}

calibrated::Slots KvWorkspace::slots(u32 k) const {
  const Buffers& own = buffers_[k % turns()];
  return {at<std::byte>(own.slots), at<u32>(own.lengths)};
}

u64 KvWorkspace::take(u64 bytes) {
  constexpr u64 kAlignment = 256;
  return std::exchange(bytes_, bytes_ + ceil_div(bytes, kAlignment) * kAlignment);
}

void KvWorkspace::plan_buffers(const KvFrame::State* frame) {
  Buffers most{};
  u64 packed = 0;
  u32 count = 0;
  const auto raise = [](u64& size, u64 needed) { size = greater(size, needed); };
  for (const BoundGroup& group : binding_.groups) {
    for (const Section& s : cut(group.whole, link_tuning.kv_section)) {
      ++count;
      const u64 column_bytes = s.tokens * sizeof(u16);
      raise(most.rows, column_bytes * greater(s.values(), s.rank));
      raise(most.factors, column_bytes * s.width());
      if (frame != nullptr && s.by_video()) continue;
      if (frame != nullptr) {
        raise(packed, frame->start_of(s.first_chunk + s.chunks()) - frame->start_of(s.first_chunk));
        continue;
      }
      raise(most.weighted, column_bytes * s.basis_columns());
      raise(most.token_levels, s.tokens);
      if (s.by_video()) continue;
      raise(most.slots, u64{s.chunks()} * s.slot_bytes());
      raise(most.lengths, s.chunks() * sizeof(u32));
      packed = most.slots;
    }
  }
  const bool are_small = kRingSlots * most.rows <= link_tuning.kv_section * sizeof(u16);
  for (u32 turn = 0; turn < lesser(count, are_small ? kRingSlots : 1); ++turn) {
    buffers_.push_back({take(most.rows), take(most.factors), take(most.weighted),
                        take(most.token_levels), take(most.slots), take(most.lengths)});
  }
  for (u32 slot = 0; slot < (frame == nullptr ? turns() : lesser(count, kRingSlots)); ++slot) {
    packed_.push_back(take(packed));
  }
}

}  // namespace widelane
