// The sizes that shape a pipeline. Tests shrink them, so that small tensors take every path.
#pragma once

#include "core/portable.hpp"

namespace widelane {

struct LinkTuning {
  /// Tensor bytes in the first segment. Segments triple from there, so that the link starts early,
  /// and shrink again where the last one's decoding would show.
  u64 least_segment = 4 << 20;
  /// A warp takes as long over one tile of words as a GPU over this much.
  u64 least_words_segment = 10 << 20;
  /// The most coded bytes in a segment.
  u64 most_segment = 24 << 20;
  /// The most of a paged cache that is dense at once, in each slot of a ring.
  u64 most_window = 32 << 20;
  /// What a link could have carried in the gap between two copies.
  u64 copy_gap = 200 << 10;
  /// A ring of longer pieces between GPUs falls out of the host's cache.
  u64 most_piece = 4 << 20;
  /// Frames up to these sizes are written to, or read from, pinned memory by the kernel itself.
  u64 direct_write = 5 << 20;
  u64 direct_read = 5 << 20;
  /// Values in a section of a calibrated frame. Sections of a third of this run side by side.
  u64 kv_section = 32 << 20;
  /// Treats a card as its own peer, which is the only way to run that path on one.
  bool self_peer = false;
};

/// Not synchronised: change it only while nothing is being moved.
inline LinkTuning link_tuning;

}  // namespace widelane
