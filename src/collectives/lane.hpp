// A lane runs calls one after another. A communicator has one for its collectives, and one for each
// direction of transfers with each other rank.
#pragma once

#include "collectives/carrier.hpp"
#include "collectives/kernels.hpp"
#include "core/streams.hpp"

namespace widelane::collectives {

class Lane {
 public:
  Lane(Wiring wiring, Watchdog& watchdog) : wiring_(std::move(wiring)), watchdog_(watchdog) {}

  /// Allocates what calls on the device need.
  void prepare(Device device);
  void run(const Call& call);
  /// `call` lacks only the fields that describe the communicator.
  void run(DirectCall call, Device device, Stream stream);
  /// Waits for the calls that have been queued.
  void drain() noexcept;

 private:
  /// The end of a call on a GPU.
  struct End {
    DeviceStream stream;
    StreamEvent event;
    u64 capture = 0;
  };

  Carrier& carrier_for(Device device, Stream stream);
  /// Has `stream` follow the last call, and returns the End in which to record the next.
  End& follow_last_call(const DeviceStream& stream);

  const Wiring wiring_;
  Watchdog& watchdog_;
  std::mutex mutex_;
  std::map<int, std::unique_ptr<Carrier>> carriers_;
  /// Direct calls stay on the first GPU, whose memory counts them.
  Device first_gpu_;
  std::shared_ptr<std::byte> direct_state_;
  /// A captured stream cannot wait for a live one's event, nor the other way round.
  End last_live_, last_captured_;
};

}  // namespace widelane::collectives
