#include "link/kv_workspace.hpp"

#include <algorithm>
#include <utility>

#include "core/streams.hpp"
#include "link/pinned_pool.hpp"
#include "link/tuning.hpp"

namespace widelane {

using calibrated::BoundGroup;
using calibrated::Section;

namespace {

constexpr u32 kMostTurns = 3;

u64 aligned(u64 bytes) {
  constexpr u64 kAlignment = 256;
  return ceil_div(bytes, kAlignment) * kAlignment;
}

/// An rANS encoder needs only two large buffers. Once the rows are weighted, the coefficients take
/// their place. Once those are quantised, the coded chunks take the place of the weighted rows.
bool reuses_buffers(const Section& section, bool encodes) { return encodes && !section.by_video(); }

std::vector<KvSegment> segments_of(std::span<const Section> groups) {
  // Leave a segment for each turn, so that copies and kernels overlap.
  const u64 most_sections =
      lesser<u64>(ceil_div<u64>(groups.size(), kMostTurns), calibrated::kMostSections);
  std::vector<KvSegment> segments;
  u64 values = 0;
  for (u32 group = 0; group < groups.size(); ++group) {
    for (const Section& section : cut(groups[group], link_tuning.kv_section)) {
      const u64 own = u64{section.tokens} * section.values();
      const bool joins = !segments.empty() && !section.by_video() &&
                         segments.back().sections.size() < most_sections &&
                         segments.back().end_chunk() == section.first_chunk &&
                         segments.back().sections.back().run == section.run &&
                         values + own <= link_tuning.kv_section;
      if (!joins) segments.emplace_back();
      values = joins ? values + own : own;
      segments.back().sections.push_back(section);
      segments.back().groups.push_back(group);
    }
  }
  return segments;
}

}  // namespace

KvWorkspace::KvWorkspace(const calibrated::Binding& binding, const KvHeader& header,
                         const KvFrame::State* frame, std::span<const float> priorities,
                         u8* non_finite, Stream stream, std::vector<gpu::Memory>& memory) {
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
  for (const BoundGroup& group : binding.groups) {
    Section& whole = groups.emplace_back(group.whole);
    profile_.push_back(binding.profile->place(group.index, binding.device,
                                              utility_stream(binding.device).stream, whole));
  }
  const bool encodes = frame == nullptr;
  segments = segments_of(groups);
  plan_buffers(encodes);
  memory_ = memory.emplace_back(gpu::allocate(bytes_, binding.device, stream)).get();

  const auto point_to_tables = [&](Section& section, u32 group) {
    section.ids = at<u32>(ids);
    section.positions = at<u32>(positions);
    section.priorities = at<float>(staged_priorities);
    section.planes = at<calibrated::Plane>(lists[group].first);
    section.levels = at<u8>(lists[group].second);
    section.non_finite = non_finite;
  };
  for (u32 group = 0; group < groups.size(); ++group) point_to_tables(groups[group], group);
  for (std::size_t k = 0; k < segments.size(); ++k) {
    Buffers next = buffers_[k % turns()];
    segments[k].lengths = at<u32>(next.lengths);
    for (std::size_t i = 0; i < segments[k].sections.size(); ++i) {
      Section& section = segments[k].sections[i];
      point_to_tables(section, segments[k].groups[i]);
      section.rows = at<std::byte>(next.rows);
      section.factors = at<std::byte>(next.factors);
      section.weighted = at<std::byte>(next.weighted);
      section.token_levels = at<std::int8_t>(next.token_levels);
      if (reuses_buffers(section, encodes)) {
        section.factors = section.rows;
        section.slots = at<std::byte>(next.weighted);
      }
      next.add(section, encodes);
    }
  }
  tables_ = pinned_mailbox(staged_bytes);
  for (const auto& [offset, bytes] : staged) std::ranges::copy(bytes, tables_.get() + offset);
  gpu::copy(memory_, tables_.get(), staged_bytes, stream);
}

u64 KvWorkspace::take(u64 bytes) { return std::exchange(bytes_, bytes_ + aligned(bytes)); }

void KvWorkspace::Buffers::add(const Section& section, bool encodes) {
  const u64 column_bytes = section.tokens * sizeof(u16);
  const u64 row_bytes = column_bytes * greater(section.values(), section.rank);
  const u64 factor_bytes = column_bytes * section.width();
  const u64 weighted_bytes = encodes ? column_bytes * section.basis_columns() : 0;
  if (reuses_buffers(section, encodes)) {
    rows += aligned(greater(row_bytes, factor_bytes));
    weighted += aligned(greater(weighted_bytes, u64{section.chunks()} * section.slot_bytes()));
    lengths += section.chunks() * sizeof(u32);
  } else {
    rows += aligned(row_bytes);
    factors += aligned(factor_bytes);
    weighted += aligned(weighted_bytes);
  }
  if (encodes) token_levels += 2 * u64{section.tokens};
}

void KvWorkspace::plan_buffers(bool encodes) {
  Buffers most{};
  for (const KvSegment& segment : segments) {
    Buffers own{};
    for (const Section& section : segment.sections) own.add(section, encodes);
    for (const auto size : {&Buffers::rows, &Buffers::factors, &Buffers::weighted,
                            &Buffers::token_levels, &Buffers::lengths}) {
      most.*size = greater(most.*size, own.*size);
    }
  }
  const bool are_small = kMostTurns * most.rows <= link_tuning.kv_section * sizeof(u16);
  const u64 turns = are_small ? kMostTurns : 1;
  for (u32 turn = 0; turn < lesser<u64>(segments.size(), turns); ++turn) {
    buffers_.push_back({take(most.rows), take(most.factors), take(most.weighted),
                        take(most.token_levels), take(most.lengths)});
  }
}

}  // namespace widelane
