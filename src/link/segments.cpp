#include "link/segments.hpp"

#include <bit>

#include "core/gpu.hpp"
#include "link/tuning.hpp"

namespace widelane {

namespace {

// Chunks of one size keep their copies aligned if there are a multiple of this.
constexpr u64 kAlignedChunks = kCopyAlignment / sizeof(Quad);

u64 rounded_down(u64 chunks) {
  return chunks < kAlignedChunks ? greater<u64>(chunks, 1) : chunks - chunks % kAlignedChunks;
}

}  // namespace

Segments::Segments(const Layout& layout, Ends ends, u64 most_bytes, bool in_windows)
    : layout_(layout) {
  // The tiles of a band lie side by side, so a window takes them all. Below, they count as one.
  const bool is_raw = layout.kind == Codec::Kind::kRaw;
  const u32 together = in_windows && !is_raw ? layout.tiling.strips : 1;
  const u32 tile_numbers = layout.in_panels ? layout.paneling.most_tile_numbers()
                                            : layout.tiling.band_rows * kTileColumns;
  const u64 tile_bytes =
      is_raw ? kRawChunkBytes : greater<u64>(u64{together} * tile_numbers * layout.number_bytes, 1);
  u64 most = rounded_down(most_bytes / greater(layout.chunk_bytes, 1U) / together);
  if (in_windows) most = lesser(most, rounded_down(link_tuning.most_window / tile_bytes));
  const u64 least =
      has_a_block_a_chunk(layout) ? link_tuning.least_segment : link_tuning.least_words_segment;
  const u64 ramps = std::popcount(u8{ends});
  std::vector<u32> ramp;
  u64 left = layout.chunks / together;
  for (u64 count = rounded_down(least / tile_bytes);
       ramps > 0 && count < most && left >= (ramps + 1) * count; count *= 3) {
    ramp.push_back(static_cast<u32>(count));
    left -= ramps * count;
  }
  const auto add = [&](u64 count) {
    list_.push_back({list_.empty() ? 0 : list_.back().first + list_.back().count,
                     static_cast<u32>(count * together)});
    most_chunks_ = greater(most_chunks_, list_.back().count);
  };
  if ((ends & kStart) != 0) {
    for (const u32 count : ramp) add(count);
  }
  for (u64 parts = ceil_div(left, most); left > 0; --parts) {
    const u64 even = ceil_div(left, parts);
    const u64 count = lesser(left, lesser(most, ceil_div(even, kAlignedChunks) * kAlignedChunks));
    add(count);
    left -= count;
  }
  if ((ends & kEnd) != 0) {
    for (; !ramp.empty(); ramp.pop_back()) add(ramp.back());
  }
  if (in_windows) window_bytes_ = pad_for_copy(most_chunks_ / together * tile_bytes);
}

void fit_in_memory(const std::function<void(u64)>& pipeline) {
  for (u64 most = link_tuning.most_segment;; most /= 4) {
    try {
      return pipeline(most);
    } catch (const OutOfMemory&) {
      if (most <= 1 << 20) throw;
    }
  }
}

Job Segments::job(u32 k, void* tensor) const {
  Job job{};
  job.layout = layout_;
  job.tensor = static_cast<std::byte*>(tensor);
  job.first = list_[k].first;
  job.count = list_[k].count;
  job.limit = layout_.max_bytes(job.first, job.count);
  return job;
}

Window Segments::window(u32 k, std::byte* data) const {
  const auto start_of = [this](u32 chunk) {
    if (chunk == layout_.chunks) return layout_.tensor_bytes;
    if (layout_.kind == Codec::Kind::kRaw) return u64{chunk} * kRawChunkBytes;
    return layout_.tiling.tile(chunk).first * layout_.number_bytes;
  };
  return {data, start_of(list_[k].first), start_of(list_[k].first + list_[k].count)};
}

}  // namespace widelane
