#include "link/kv_workspace.hpp"

#include <algorithm>
#include <utility>

#include "core/streams.hpp"
#include "link/pinned_pool.hpp"
#include "link/tuning.hpp"

namespace widelane {

using calibrated::BoundGroup;
using calibrated::Section;

KvWorkspace::KvWorkspace(const calibrated::Binding& binding, const KvHeader& header,
                         const KvFrame::State* frame, std::span<const float> priorities,
                         u8* non_finite, Stream stream, std::vector<gpu::Memory>& memory)
    : binding_(binding) {
  std::vector<std::pair<u64, std::span<const std::byte>>> staged;
  const auto stage = [&](const auto& values) {
    const auto bytes = std::as_bytes(std::span(values));
    return staged.emplace_back(take(bytes.size()), bytes).first;
  };
  const u64 ids = stage(header.ids);
  const u64 positions = stage(header.positions);
  const u64 staged_priorities = stage(priorities);
  std::vector<std::pair<u64, u64>> lists;
  for (const BoundGroup& group : binding.groups) {
    const u64 planes = stage(group.planes);
    lists.emplace_back(planes, stage(group.levels));
  }
  if (frame != nullptr) {
    const u64 start = frame->layout.entry_at(0);
    index_ = stage(frame->bytes.subspan(start, frame->layout.index_end() - start));
  }
  const u64 staged_bytes = bytes_;
  plan_buffers(frame == nullptr);
  memory_ = memory.emplace_back(gpu::allocate(bytes_, binding.device, stream)).get();

  for (std::size_t i = 0; i < binding.groups.size(); ++i) {
    Section& whole = groups.emplace_back(binding.groups[i].whole);
    whole.ids = at<u32>(ids);
    whole.positions = at<u32>(positions);
    whole.priorities = at<float>(staged_priorities);
    whole.planes = at<calibrated::Plane>(lists[i].first);
    whole.levels = at<u8>(lists[i].second);
    whole.non_finite = non_finite;
    profile_.push_back(binding.profile->place(binding.groups[i].index, binding.device,
                                              utility_stream(binding.device).stream, whole));
    for (Section section : cut(whole, link_tuning.kv_section)) {
      const Buffers& own = buffers_[sections.size() % turns()];
      section.rows = at<std::byte>(own.rows);
      section.factors = at<std::byte>(own.factors);
      section.weighted = at<std::byte>(own.weighted);
      section.token_levels = at<std::int8_t>(own.token_levels);
      sections.push_back(section);
      group_of.push_back(i);
    }
  }
  tables_ = pinned_mailbox(staged_bytes);
  for (const auto& [offset, bytes] : staged) std::ranges::copy(bytes, tables_.get() + offset);
  gpu::copy(memory_, tables_.get(), staged_bytes, stream);
}

calibrated::Slots KvWorkspace::slots(u32 k) const {
  const Buffers& own = buffers_[k % turns()];
  return {at<std::byte>(own.slots), at<u32>(own.lengths)};
}

u64 KvWorkspace::take(u64 bytes) {
  constexpr u64 kAlignment = 256;
  return std::exchange(bytes_, bytes_ + ceil_div(bytes, kAlignment) * kAlignment);
}

void KvWorkspace::plan_buffers(bool encodes) {
  constexpr u32 kMostTurns = 3;
  Buffers most{};
  u32 count = 0;
  const auto raise = [](u64& size, u64 needed) { size = greater(size, needed); };
  for (const BoundGroup& group : binding_.groups) {
    for (const Section& s : cut(group.whole, link_tuning.kv_section)) {
      ++count;
      const u64 column_bytes = s.tokens * sizeof(u16);
      raise(most.rows, column_bytes * greater(s.values(), s.rank));
      raise(most.factors, column_bytes * s.width());
      if (!encodes) continue;
      raise(most.weighted, column_bytes * s.basis_columns());
      raise(most.token_levels, 2 * u64{s.tokens});
      if (s.by_video()) continue;
      raise(most.slots, u64{s.chunks()} * s.slot_bytes());
      raise(most.lengths, s.chunks() * sizeof(u32));
    }
  }
  u64 fitting = link_tuning.kv_section * sizeof(u16) / greater<u64>(most.rows, 1);
  if (const char* given = std::getenv("WL_TURNS")) fitting = std::atoi(given);  // TUNE
  for (u32 turn = 0; turn < lesser<u64>(count, std::clamp<u64>(fitting, 1, kMostTurns)); ++turn) {
    buffers_.push_back({take(most.rows), take(most.factors), take(most.weighted),
                        take(most.token_levels), take(most.slots), take(most.lengths)});
  }
}

}  // namespace widelane
