// What carries out a call's rounds for tensors on one device.
#pragma once

#include <memory>

#include "collectives/schedule.hpp"
#include "collectives/watchdog.hpp"

namespace widelane::collectives {

/// The outboxes of one lane, as one rank sees them.
struct Wiring {
  Group& group;
  u32 lane;  ///< Its index in RankState::waits.
  /// The ranks that read this rank's outbox, and those whose outboxes it reads.
  std::vector<u32> readers, writers;

  [[nodiscard]] bool is_collective() const { return lane == 0; }
  /// The outbox of one of `writers`, or this rank's own if it has readers.
  [[nodiscard]] Outbox outbox_of(u32 rank) const;
  /// The flags of a slot in this rank's outbox.
  [[nodiscard]] std::vector<PeerFlag> outgoing_flags(u32 slot) const;
  /// This rank's flags of that slot in the writers' outboxes.
  [[nodiscard]] std::vector<PeerFlag> incoming_flags(u32 slot) const;
};

/// The memory in which a message is decoded for a sum, or which its encoder uses.
inline u64 scratch_bytes_for(u64 piece_bytes) { return pad16(piece_bytes * 5 / 4 + (64 << 10)); }

/// Each round is posted, fetched and consumed, and those steps of up to kDepth rounds overlap.
class Carrier {
 public:
  virtual ~Carrier() = default;

  /// Puts the round's messages in this rank's outbox.
  virtual void post(const Call& call, u32 round) = 0;
  /// Brings the others' messages within reach.
  virtual void fetch(const Call& call, u32 round) = 0;
  /// Decodes them, and delivers or combines them.
  virtual void consume(const Call& call, u32 round) = 0;
  /// Ends a call, which may have been cut short. Its outputs become NaN if the communicator has
  /// failed by then.
  virtual void conclude(const Call& call) = 0;
};

std::unique_ptr<Carrier> make_host_carrier(const Wiring& wiring);
/// The device is current.
std::unique_ptr<Carrier> make_gpu_carrier(const Wiring& wiring, Device device);

}  // namespace widelane::collectives
