// Chooses between a device's video engines and the software back end.
#pragma once

#include "codec/video/pool.hpp"

namespace widelane::video {

/// The hardware encoders, or the hardware decoders, of one device.
template <class Session>
struct Engines {
  u32 count = 0;
  /// The pool is null if the engines cannot be used, and `obstacle` then says why. On the CPU both
  /// are empty.
  std::shared_ptr<Pool<Session>> pool{};
  std::string obstacle{};

  /// Opens a software session instead. If that fails too, it throws Unavailable with both `reason`
  /// and the new one.
  static std::unique_ptr<Session> fall_back(Device device, const std::string& reason);

  /// Calls use(session) with a hardware session. If that throws Unavailable, it calls it again with
  /// a software session.
  void with_session(Device device, const std::function<void(Session&)>& use) const;
  /// A session for the caller to keep.
  [[nodiscard]] std::unique_ptr<Session> own_session(Device device) const;
};

// The device must be current. The first call for a device detects its engines, and runs the
// encoder's self-test.
Engines<Encoder> encoders_of(Device device);
Engines<Decoder> decoders_of(Device device);

/// Closes every idle session, so that the next call detects the engines again.
void forget_engines();

}  // namespace widelane::video
