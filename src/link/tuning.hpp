// The sizes that shape a pipeline. Tests shrink them, so that small tensors take every path.
#pragma once

#include "core/portable.hpp"

namespace widelane {

struct LinkTuning {
  /// Tensor bytes coded at a time. Segments grow from the least by `growth`, so that the link
  /// starts early, and shrink again where the last one's decoding would show.
  u64 least_segment = 4 << 20;
  u64 most_segment = 32 << 20;
  u32 growth = 4;
  /// Coded bytes in one copy between GPUs. The second hop trails the first by this much.
  u64 piece = 2 << 20;
  /// Frames up to these sizes are written to, or read from, pinned memory by the kernel itself.
  u64 direct_write = 4 << 20;
  u64 direct_read = 2 << 20;
  /// Treats a card as its own peer, which is the only way to run that path on one.
  bool self_peer = false;
};

/// Not synchronised: change it only while nothing is being moved.
inline LinkTuning link_tuning;

}  // namespace widelane
