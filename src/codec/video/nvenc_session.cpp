#include "codec/video/nvenc_session.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "codec/video/nvenc.hpp"
#include "codec/video/settings.hpp"
#include "core/gpu.hpp"

namespace widelane::video {
namespace {

void load_calls(NV_ENCODE_API_FUNCTION_LIST& calls) {
  const SharedLibrary library(settings.nvenc_library);
  decltype(NvEncodeAPIGetMaxSupportedVersion)* get_version = nullptr;
  decltype(NvEncodeAPICreateInstance)* create = nullptr;
  if (!library.find("NvEncodeAPIGetMaxSupportedVersion", get_version) ||
      !library.find("NvEncodeAPICreateInstance", create)) {
    throw Unavailable(missing_driver_library(library));
  }
  const auto spelt = [](u32 version) {
    return std::to_string(version >> 4) + "." + std::to_string(version & 15);
  };
  constexpr u32 kNeeded = NVENCAPI_MAJOR_VERSION << 4 | NVENCAPI_MINOR_VERSION;
  u32 offered = 0;
  calls.version = NV_ENCODE_API_FUNCTION_LIST_VER;
  if (get_version(&offered) != NV_ENC_SUCCESS || offered < kNeeded ||
      create(&calls) != NV_ENC_SUCCESS) {
    throw Unavailable("the driver offers NVENC's API " + spelt(offered) +
                      ", and this build needs " + spelt(kNeeded) + "; update the driver");
  }
}

}  // namespace

NvencSession::NvencSession(Device device) {
  load_calls(calls_);
  NV_ENC_OPEN_ENCODE_SESSION_EX_PARAMS parameters{};
  parameters.version = NV_ENC_OPEN_ENCODE_SESSION_EX_PARAMS_VER;
  parameters.apiVersion = NVENCAPI_VERSION;
  parameters.deviceType = NV_ENC_DEVICE_TYPE_CUDA;
  parameters.device = device.is_cuda() ? gpu::current_context() : &settings;
  const NVENCSTATUS status = calls_.nvEncOpenEncodeSessionEx(&parameters, &handle_);
  if (status == NV_ENC_SUCCESS) return;
  if (handle_ != nullptr) calls_.nvEncDestroyEncoder(std::exchange(handle_, nullptr));
  if (status == NV_ENC_ERR_NO_ENCODE_DEVICE || status == NV_ENC_ERR_UNSUPPORTED_DEVICE) {
    throw Unavailable("this GPU has no NVENC");
  }
  // Drivers report the limit on sessions with either of these two codes.
  if (status == NV_ENC_ERR_OUT_OF_MEMORY || status == NV_ENC_ERR_INCOMPATIBLE_CLIENT_KEY) {
    throw NoSession("the system's limit on NVENC sessions is reached, or the GPU's memory is full");
  }
  fail("open a session", status);
}

NvencSession::~NvencSession() { calls_.nvEncDestroyEncoder(handle_); }

bool NvencSession::offers(const GUID& preset) const {
  std::array<GUID, 64> presets{};
  u32 count = 0;
  require("list its presets", &NV_ENCODE_API_FUNCTION_LIST::nvEncGetEncodePresetGUIDs,
          NV_ENC_CODEC_HEVC_GUID, presets.data(), static_cast<u32>(presets.size()), &count);
  return std::ranges::any_of(
      presets, [&](const GUID& one) { return std::memcmp(&one, &preset, sizeof one) == 0; });
}

int NvencSession::capability(NV_ENC_CAPS which) const {
  NV_ENC_CAPS_PARAM query{};
  query.version = NV_ENC_CAPS_PARAM_VER;
  query.capsToQuery = which;
  int value = 0;
  require("tell what it supports", &NV_ENCODE_API_FUNCTION_LIST::nvEncGetEncodeCaps,
          NV_ENC_CODEC_HEVC_GUID, &query, &value);
  return value;
}

void NvencSession::fail(const char* action, NVENCSTATUS status) const {
  const char* detail = handle_ == nullptr ? nullptr : calls_.nvEncGetLastErrorString(handle_);
  throw Unavailable(std::string("NVENC could not ") + action + ": status " +
                    std::to_string(status) +
                    (detail == nullptr || *detail == '\0' ? "" : std::string(", ") + detail));
}

}  // namespace widelane::video
