// An NVENC session, opened through the driver's library. The system allows only a few at a time.
#pragma once

#include <ffnvcodec/nvEncodeAPI.h>

#include "codec/video/hevc.hpp"

namespace widelane::video {

/// Every failure throws Unavailable.
class NvencSession {
 public:
  /// Opens a session on the current device.
  explicit NvencSession(Device device);
  NvencSession(const NvencSession&) = delete;
  NvencSession& operator=(const NvencSession&) = delete;
  ~NvencSession();

  template <class Call, class... Arguments>
  NVENCSTATUS attempt(Call NV_ENCODE_API_FUNCTION_LIST::* call, Arguments... arguments) const {
    return (calls_.*call)(handle_, arguments...);
  }
  template <class Call, class... Arguments>
  void require(const char* action, Call call, Arguments... arguments) const {
    const NVENCSTATUS status = attempt(call, arguments...);
    if (status != NV_ENC_SUCCESS) fail(action, status);
  }

  // These query the HEVC encoder.
  /// NVIDIA's header requires this query before a preset's configuration is requested.
  [[nodiscard]] bool offers(const GUID& preset) const;
  [[nodiscard]] int capability(NV_ENC_CAPS which) const;

 private:
  [[noreturn]] void fail(const char* action, NVENCSTATUS status) const;

  NV_ENCODE_API_FUNCTION_LIST calls_{};
  void* handle_ = nullptr;
};

}  // namespace widelane::video
