// One of the few encode sessions that the system allows, from the driver's library.
#pragma once

#include <ffnvcodec/nvEncodeAPI.h>

#include "codec/video/hevc.hpp"

namespace widelane::video {

/// Every failure is Unavailable.
class NvencSession {
 public:
  /// On the current device.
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

  // For HEVC.
  /// The header has a session ask this before it asks for a preset.
  [[nodiscard]] bool offers(const GUID& preset) const;
  [[nodiscard]] int capability(NV_ENC_CAPS which) const;

 private:
  [[noreturn]] void fail(const char* action, NVENCSTATUS status) const;

  NV_ENCODE_API_FUNCTION_LIST calls_{};
  void* handle_ = nullptr;
};

}  // namespace widelane::video
