// How a transfer's frames are cut into segments, each of which crosses the link as one.
#pragma once

#include <memory>
#include <vector>

#include "codec/job.hpp"
#include "link/block_copy.hpp"

namespace widelane {

/// The slots of a ring. While a stall keeps one from being filled, two can still feed the link.
inline constexpr u32 kRingSlots = 4;

/// A run of the chunks of one of a transfer's frames.
struct ChunkRun {
  u32 frame, first, count;
};

/// It depends on no address, so it serves every transfer of the same kind.
struct Plan {
  struct Options {
    /// The staging at each end. Frames that need more pass through a ring of kRingSlots.
    u64 depth;
    /// Whether the first segments, or the last, are short, so that the link idles less for them.
    bool ramps_up = false, ramps_down = false;
    /// Whether segments are gathered from blocks, and so need room for their part of the tensor.
    bool is_paged = false;

    bool operator==(const Options&) const = default;
  };

  /// Each thread remembers its latest plans. The codecs are settled.
  static std::shared_ptr<const Plan> of(const std::vector<FrameInfo>& frames,
                                        const Options& options);
  Plan(std::vector<FrameInfo> infos, const Options& given);

  [[nodiscard]] bool is_whole(const ChunkRun& run) const {
    return run.count == layouts[run.frame].chunks;
  }
  [[nodiscard]] bool is_last(const ChunkRun& run) const {
    return run.first + run.count == layouts[run.frame].chunks;
  }
  /// The bytes of its tensor that a run covers, if the layout has windows. They are to lie at
  /// `data`.
  [[nodiscard]] Window window(const ChunkRun& run, std::byte* data = nullptr) const;
  /// Where a run starts in its frame if all earlier chunks have their greatest length.
  [[nodiscard]] u64 begin_of(const ChunkRun& run) const {
    return layouts[run.frame].index_end() + pad16(layouts[run.frame].max_bytes(0, run.first));
  }
  /// A job that starts there, and has no addresses yet.
  [[nodiscard]] Job job(const ChunkRun& run) const;

  std::vector<FrameInfo> frames;
  Options options;
  std::vector<Layout> layouts;
  /// A segment is part of one frame, or several whole ones.
  std::vector<std::vector<ChunkRun>> segments;
  u32 slots = 0;
};

}  // namespace widelane
