// What a test sees of the stand-in for NVENC's driver library, and how it makes it misbehave.
#pragma once

#include <string>
#include <vector>

namespace widelane::test {

struct StandIn {
  enum class Fault : unsigned char {
    kNone,
    kNoEncoder,
    kOldDriver,
    kNo444,
    kSwapsPlanes,
    kTakesLowBits,
    kCannotReconfigure,
    kRunsOutOfBuffer,
    kWantsMoreInput,
  };

  Fault fault = Fault::kNone;
  int engines = 3;
  /// For the whole system.
  int session_limit = 8;

  /// Each is a rule of the header or the programming guide that was broken.
  std::vector<std::string> violations{};
  int open_sessions = 0;
  int sessions_opened = 0;
  int sessions_refused = 0;
  int pictures = 0;
};

/// A function that returns a pointer to it.
inline constexpr const char* kStandInEntry = "widelane_stand_in";

}  // namespace widelane::test
