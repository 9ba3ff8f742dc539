// The names of the driver's video libraries. Tests replace them with stand-ins, or with libraries
// that do not exist.
#pragma once

#include <chrono>
#include <string>

#include "core/shared_library.hpp"

namespace widelane::video {

struct Settings {
  std::string nvenc_library = "libnvidia-encode.so.1";
  std::string nvdec_library = "libnvcuvid.so.1";
  /// Uses NVENC for tensors on the host too. Only a stand-in accepts that; it lets tests run the
  /// NVENC code without a GPU.
  bool nvenc_on_host = false;
  /// After the driver has refused a session, no other is requested for this long.
  std::chrono::milliseconds pause_after_refusal{5000};
};

/// Not synchronised: change it only while nothing is being coded, and then call forget_engines().
inline Settings& settings = *new Settings;

inline std::string missing_driver_library(const SharedLibrary& library) {
  return "the driver's video library is missing or too old (" + library.failure() +
         "); in a container, add video to NVIDIA_DRIVER_CAPABILITIES";
}

}  // namespace widelane::video
