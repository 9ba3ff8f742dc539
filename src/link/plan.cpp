#include "link/plan.hpp"

#include <algorithm>
#include <deque>

#include "link/transport.hpp"
#include "link/tuning.hpp"

namespace widelane {
namespace {

constexpr std::size_t kRememberedPlans = 16;
// Chunks of one size keep their copies aligned if there are a multiple of this.
constexpr u64 kAlignedChunks = kCopyAlignment / sizeof(Quad);

u64 rounded_down(u64 count) {
  return count < kAlignedChunks ? greater<u64>(count, 1) : count - count % kAlignedChunks;
}

u64 staging_bytes(const Layout& layout, bool is_paged) {
  return layout.max_frame_bytes() + (is_paged ? layout.tensor_bytes : 0);
}

/// The number of chunks in each segment of a frame, where none needs much more than `most_bytes`.
std::vector<u32> cut(const Layout& layout, u64 most_bytes, const Plan::Options& options) {
  // The tiles of a band lie side by side in the tensor, so a window takes them all.
  const u32 unit = options.is_paged ? layout.chunks_per_band() : 1;
  u64 left = layout.chunks / unit;
  const u64 needed = staging_bytes(layout, options.is_paged);
  const u64 most = needed <= most_bytes ? left : rounded_down(most_bytes / ceil_div(needed, left));
  const u64 least =
      layout.has_block_per_chunk() ? link_tuning.least_segment : link_tuning.least_warp_segment;
  const u64 ramps = u64{options.ramps_up} + u64{options.ramps_down};
  std::vector<u32> ramp;
  for (u64 count = rounded_down(least / greater<u64>(layout.tensor_bytes / left, 1));
       ramps > 0 && count < most && left >= (ramps + 1) * count; count *= link_tuning.growth) {
    ramp.push_back(count * unit);
    left -= ramps * count;
  }
  std::vector<u32> counts;
  if (options.ramps_up) counts = ramp;
  for (u64 parts = ceil_div(left, most); left > 0; --parts) {
    const u64 even = ceil_div(ceil_div(left, parts), kAlignedChunks) * kAlignedChunks;
    const u64 count = std::min({left, most, even});
    counts.push_back(count * unit);
    left -= count;
  }
  if (options.ramps_down) counts.insert(counts.end(), ramp.rbegin(), ramp.rend());
  return counts;
}

}  // namespace

std::shared_ptr<const Plan> Plan::of(const std::vector<FrameInfo>& frames, const Options& options) {
  thread_local std::deque<std::pair<LinkTuning, std::shared_ptr<const Plan>>> latest;
  for (const auto& [tuning, plan] : latest) {
    if (plan->options == options && tuning == link_tuning && plan->frames == frames) return plan;
  }
  if (latest.size() == kRememberedPlans) latest.pop_back();
  return latest.emplace_front(link_tuning, std::make_shared<Plan>(frames, options)).second;
}

Plan::Plan(std::vector<FrameInfo> infos, const Options& given)
    : frames(std::move(infos)), options(given) {
  u64 total = 0;
  for (const FrameInfo& info : frames)
    total += staging_bytes(layouts.emplace_back(Layout::of(info)), options.is_paged);
  const u64 most_bytes = total <= options.depth ? options.depth : options.depth / kRingSlots;
  u64 room = 0;  // What the last segment has left for more whole frames.
  for (u32 frame = 0; frame < layouts.size(); ++frame) {
    Options own = options;
    own.ramps_up &= frame == 0;
    own.ramps_down &= frame + 1 == layouts.size();
    const u64 needed = staging_bytes(layouts[frame], options.is_paged);
    for (u32 first = 0; const u32 count : cut(layouts[frame], most_bytes, own)) {
      const ChunkRun run{frame, std::exchange(first, first + count), count};
      if (!is_whole(run) || needed > room) {
        segments.emplace_back();
        room = is_whole(run) ? most_bytes : 0;
      }
      segments.back().push_back(run);
      room -= lesser(room, needed);
    }
  }
  slots = total <= options.depth ? segments.size() : lesser<u64>(segments.size(), kRingSlots);
}

Window Plan::window(const ChunkRun& run, std::byte* data) const {
  const Layout& layout = layouts[run.frame];
  return {data, layout.chunk_start(run.first), layout.chunk_start(run.first + run.count)};
}

Job Plan::job(const ChunkRun& run) const {
  Job job{};
  job.layout = layouts[run.frame];
  job.first = run.first;
  job.count = run.count;
  job.room = job.layout.max_bytes(run.first, run.count);
  job.begin = begin_of(run);
  job.limit = job.begin + job.room;
  return job;
}

}  // namespace widelane
