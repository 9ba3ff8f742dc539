// Chooses between a device's video engines and the software back end.
#pragma once

#include "codec/video/pool.hpp"

namespace widelane::video {

/// One kind of engine on one device.
template <class Session>
struct Engines {
  u32 count = 0;
  /// Null if they cannot be used, and `obstacle` then says why. That is empty on the CPU.
  std::shared_ptr<Pool<Session>> pool{};
  std::string obstacle{};

  /// The software back end's session. Throws Unavailable, with both reasons.
  static std::unique_ptr<Session> fall_back(Device device, const std::string& reason);

  /// Calls use(session) on an engine, and again in software if that cannot do it.
  void with_session(Device device, const std::function<void(Session&)>& use) const;
  /// A session for the caller to keep.
  [[nodiscard]] std::unique_ptr<Session> own_session(Device device) const;
};

// The device is current. The first call on it looks for the engines, and tests any encoder.
Engines<Encoder> encoders_of(Device device);
Engines<Decoder> decoders_of(Device device);

/// Closes every idle session, so that the next call looks again.
void forget_engines();

}  // namespace widelane::video
