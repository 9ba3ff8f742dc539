// A move between GPUs that has been queued, with all that must stay untouched until it is over.
#pragma once

#include <functional>
#include <memory>

#include "link/pipelines.hpp"
#include "link/port.hpp"

namespace widelane {

class Transit {
 public:
  /// About `bytes` will be carried. Throws the failure of an earlier move, if there was one. Waits
  /// for earlier moves if too many are under way, or they hold the pinned memory that this one
  /// needs.
  Transit(const GpuEnd& from, const GpuEnd& to, bool by_peer, u64 bytes, u64 overflow_bytes);

  [[nodiscard]] Port& source() { return source_; }
  [[nodiscard]] Port& target() { return target_; }
  /// Pinned memory for the caller.
  [[nodiscard]] std::byte* overflow() const { return pinned_.data() + ring_bytes_; }

  /// Forks the ports, unless the move is one segment in one piece.
  void open(u32 segments);
  /// Queues a copy from the source's memory to the target's, on the ports' copy streams.
  void carry(std::byte* to, const std::byte* from, u64 bytes);

  /// Run once the move is over and has succeeded.
  std::function<void()> on_arrival = [] {};

 private:
  void carry_piece(std::byte* to, const std::byte* from, u64 bytes);
  void carry_by_peer(std::byte* to, const std::byte* from, u64 bytes);

  bool by_peer_;
  u64 piece_;
  u64 ring_bytes_;
  u32 pieces_ = 0;
  PinnedBlock pinned_;
  Port source_, target_;
  bool is_long_;
};

/// Waits for the move and throws its failure, or joins the ports and leaves that to a later call.
void conclude(std::unique_ptr<Transit> transit, bool wait);

/// What keeps a ring within a quarter of the pool's cap.
u64 most_for_a_pinned_slot();

/// A block for which moves under way are waited for, if the pool has no room beside them.
PinnedBlock take_pinned(u64 bytes);

}  // namespace widelane
