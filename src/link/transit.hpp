// A move between GPUs that has been queued, with all that must stay untouched until it is over.
#pragma once

#include <functional>
#include <memory>

#include "link/pipelines.hpp"
#include "link/port.hpp"

namespace widelane {

struct Transit {
  PinnedBlock pinned;
  Port source;
  Port target;
  /// Run once the move is over and has succeeded.
  std::function<void()> on_arrival;

  /// Throws the failure of an earlier move, if there was one. Waits for earlier moves if too many
  /// are under way, or they hold the pinned memory that this one needs.
  Transit(u64 pinned_bytes, const GpuEnd& from, const GpuEnd& to);

  /// Queues a copy from the source's memory to the target's, on the ports' copy streams. It passes
  /// through `via` a piece at a time, or, if that is null, takes the peer path.
  void carry(std::byte* to, std::byte* via, const std::byte* from, u64 bytes, u64 piece) const;
};

/// The piece for a move of `bytes`. The second hop trails the first by a piece, and each costs a
/// gap.
u64 piece_for(u64 bytes);

/// Joins the ports. Then waits for the move and throws its failure, or leaves that to a later call.
void conclude(std::unique_ptr<Transit> transit, bool wait);

/// A block for which moves under way are waited for, if the pool has no room beside them.
PinnedBlock take_pinned(u64 bytes);

}  // namespace widelane
