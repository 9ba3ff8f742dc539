// The sizes that shape a pipeline. Tests shrink them, so that small tensors take every path.
#pragma once

#include "core/portable.hpp"

namespace widelane {

struct LinkTuning {
  /// Tensor bytes in the first segment. Segments grow from there by `growth`, so that the link
  /// starts early, and shrink again towards an end that decodes.
  u64 least_segment = 4 << 20;
  u64 growth = 3;
  /// The same where a warp codes each chunk, which takes as long as a GPU does over this much.
  u64 least_warp_segment = 10 << 20;
  /// If not 0, the staging at each end of a pipeline, whatever the link and the stalls.
  u64 depth = 0;
  /// The most of a paged cache that the CPU makes dense at once.
  u64 most_window = 32 << 20;
  /// What a link could have carried in the gap between two copies.
  u64 copy_gap = 200 << 10;
  /// The longest copy through the host between GPUs. A ring of longer ones misses the host's cache.
  u64 most_piece = 4 << 20;
  /// A blocking call's kernel writes, or reads, a pinned frame of up to this size itself.
  u64 direct_write = 5 << 20;
  u64 direct_read = 10 << 20;
  /// The most values in a segment of a calibrated frame. Those of a third of this run side by side.
  u64 kv_section = 48 << 20;
  /// Treats a card as its own peer, which is the only way to run that path on one.
  bool self_peer = false;

  bool operator==(const LinkTuning&) const = default;
};

/// Not synchronised: change it only while nothing is being moved.
inline LinkTuning link_tuning;

}  // namespace widelane
