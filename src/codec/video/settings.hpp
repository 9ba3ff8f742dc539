// Where the driver's video libraries are. Tests put stand-ins, or nothing, in their place.
#pragma once

#include <chrono>
#include <string>

#include "core/shared_library.hpp"

namespace widelane::video {

struct Settings {
  std::string nvenc_library = "libnvidia-encode.so.1";
  std::string nvdec_library = "libnvcuvid.so.1";
  /// Gives host memory to NVENC, which only a stand-in takes. It is how that code runs with no GPU.
  bool nvenc_on_host = false;
  /// How long no further session is asked for, once one has been refused.
  std::chrono::milliseconds pause_after_refusal{5000};
};

/// Not synchronised: change it only while nothing is being coded, and then call forget_engines().
inline Settings& settings = *new Settings;

inline std::string missing_driver_library(const SharedLibrary& library) {
  return "the driver's video library is missing or too old (" + library.failure() +
         "); in a container, add video to NVIDIA_DRIVER_CAPABILITIES";
}

}  // namespace widelane::video
