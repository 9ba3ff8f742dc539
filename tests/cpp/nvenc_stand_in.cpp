// A stand-in for libnvidia-encode.so. It holds its caller to the rules of nvEncodeAPI.h and
// NVIDIA's programming guide, and returns real HEVC from the FFmpeg module. Where a CUDA context is
// current, it takes that context's device memory, and otherwise host memory.
#include "nvenc_stand_in.hpp"

#include <dlfcn.h>
#include <ffnvcodec/nvEncodeAPI.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <stdexcept>
#include <utility>

#include "codec/video/ffmpeg/module.hpp"

namespace widelane::test {
namespace {

using Fault = StandIn::Fault;

struct Resource {
  NV_ENC_REGISTER_RESOURCE given;
  bool is_mapped = false;
  /// Whether a picture was sent from it whose bytes have not been locked.
  bool is_busy = false;
};

struct Output {
  std::vector<std::uint8_t> bytes;
  Resource* source = nullptr;
  bool is_locked = false;
};

struct Session {
  void* context = nullptr;
  std::optional<NV_ENC_INITIALIZE_PARAMS> parameters;
  NV_ENC_CONFIG config{};
  void** stream = nullptr;
  void* stream_value = nullptr;
  bool is_flushed = true;
  bool knows_presets = false;
  std::map<void*, std::unique_ptr<Resource>> resources;
  std::map<void*, std::unique_ptr<Output>> outputs;
  std::shared_ptr<ffmpeg::Coder> coder;
};

struct Violation : std::runtime_error {
  Violation(const char* rule, NVENCSTATUS returned) : std::runtime_error(rule), status(returned) {}

  NVENCSTATUS status;
};

StandIn state;
std::mutex mutex;
std::set<Session*> sessions;

void require(bool holds, const char* rule, NVENCSTATUS status = NV_ENC_ERR_INVALID_PARAM) {
  if (!holds) throw Violation{rule, status};
}

template <class Struct>
void require_version(const Struct* given, std::uint32_t version) {
  require(given != nullptr, "a struct is given", NV_ENC_ERR_INVALID_PTR);
  require(given->version == version, "a struct has its version", NV_ENC_ERR_INVALID_VERSION);
}

template <class Array>
bool is_zero(const Array& values) {
  return std::ranges::all_of(values, [](auto value) { return value == decltype(value){}; });
}

bool is_same(const GUID& a, const GUID& b) { return std::memcmp(&a, &b, sizeof a) == 0; }

template <class Function>
Function* from_cuda(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  return library == nullptr ? nullptr : reinterpret_cast<Function*>(dlsym(library, name));
}

void* current_context() {
  void* context = nullptr;
  if (auto* get = from_cuda<int(void**)>("cuCtxGetCurrent")) get(&context);
  return context;
}

const ffmpeg::Calls& software() {
  const char* named = std::getenv("WIDELANE_FFMPEG");
  static const auto entry = reinterpret_cast<const ffmpeg::Calls* (*)()>(
      dlsym(dlopen(named != nullptr ? named : WIDELANE_FFMPEG_MODULE, RTLD_LAZY), ffmpeg::kEntry));
  return *entry();
}

template <class Body>
NVENCSTATUS checked(Body body) {
  const std::lock_guard lock(mutex);
  try {
    return body();
  } catch (const Violation& violation) {
    state.violations.emplace_back(violation.what());
    return violation.status;
  }
}

/// The call that the API has for a function of a session.
template <auto kBody, class... Arguments>
NVENCSTATUS NVENCAPI entry(void* handle, Arguments... arguments) {
  return checked([&] {
    auto* session = static_cast<Session*>(handle);
    require(sessions.contains(session), "the session is open", NV_ENC_ERR_INVALID_ENCODERDEVICE);
    require(session->context == nullptr || session->context == current_context(),
            "the session's context is current", NV_ENC_ERR_INVALID_DEVICE);
    return kBody(*session, arguments...);
  });
}

const NV_ENC_INITIALIZE_PARAMS& parameters_of(const Session& session) {
  if (session.parameters) return *session.parameters;
  throw Violation{"the session is initialised", NV_ENC_ERR_ENCODER_NOT_INITIALIZED};
}

int depth_of(const NV_ENC_CONFIG& config) {
  const NV_ENC_CONFIG_HEVC& hevc = config.encodeCodecConfig.hevcConfig;
#if NVENCAPI_MAJOR_VERSION * 100 + NVENCAPI_MINOR_VERSION >= 1202
  return hevc.inputBitDepth == hevc.outputBitDepth ? hevc.outputBitDepth : 0;
#else
  return 8 + hevc.pixelBitDepthMinus8;
#endif
}

NVENCSTATUS NVENCAPI open(NV_ENC_OPEN_ENCODE_SESSION_EX_PARAMS* given, void** handle) {
  return checked([&] {
    require_version(given, NV_ENC_OPEN_ENCODE_SESSION_EX_PARAMS_VER);
    require(given->apiVersion == NVENCAPI_VERSION, "the API's version is named");
    require(given->deviceType == NV_ENC_DEVICE_TYPE_CUDA && given->device != nullptr,
            "the device is a CUDA context");
    require(is_zero(given->reserved1) && is_zero(given->reserved2), "reserved fields are zero");
    // A failed call, too, leaves something to destroy.
    auto* session = *sessions.insert(new Session).first;
    session->context = given->device == current_context() ? given->device : nullptr;
    *handle = session;
    const bool is_over = ++state.open_sessions > state.session_limit;
    ++(is_over ? state.sessions_refused : state.sessions_opened);
    if (state.fault == Fault::kNoEncoder) return NV_ENC_ERR_UNSUPPORTED_DEVICE;
    return is_over ? NV_ENC_ERR_OUT_OF_MEMORY : NV_ENC_SUCCESS;
  });
}

NVENCSTATUS get_caps(Session& /*session*/, GUID codec, NV_ENC_CAPS_PARAM* query, int* value) {
  require_version(query, NV_ENC_CAPS_PARAM_VER);
  require(is_same(codec, NV_ENC_CODEC_HEVC_GUID), "the codec is HEVC");
  const bool lacks =
      state.fault == Fault::kNo444 && query->capsToQuery == NV_ENC_CAPS_SUPPORT_YUV444_ENCODE;
  *value = query->capsToQuery == NV_ENC_CAPS_NUM_ENCODER_ENGINES ? state.engines : !lacks;
  return NV_ENC_SUCCESS;
}

NVENCSTATUS list_presets(Session& session, GUID /*codec*/, GUID* presets, std::uint32_t room,
                         std::uint32_t* count) {
  require(room >= 2, "the list has room");
  presets[0] = NV_ENC_PRESET_P4_GUID;
  presets[1] = NV_ENC_PRESET_P1_GUID;
  *count = 2;
  session.knows_presets = true;
  return NV_ENC_SUCCESS;
}

// With all that a real preset may turn on.
NVENCSTATUS get_preset(Session& session, GUID codec, GUID /*preset*/, NV_ENC_TUNING_INFO tuning,
                       NV_ENC_PRESET_CONFIG* preset) {
  require(session.knows_presets, "the presets are listed first");
  require_version(preset, NV_ENC_PRESET_CONFIG_VER);
  require_version(&preset->presetCfg, NV_ENC_CONFIG_VER);
  require(is_same(codec, NV_ENC_CODEC_HEVC_GUID) && tuning != NV_ENC_TUNING_INFO_UNDEFINED,
          "a preset is asked for with a codec and a tuning");
  NV_ENC_CONFIG& config = preset->presetCfg;
  config.gopLength = 250;
  config.frameIntervalP = 4;
  config.rcParams.rateControlMode = NV_ENC_PARAMS_RC_VBR;
  config.rcParams.enableLookahead = 1;
  config.rcParams.enableAQ = 1;
  config.encodeCodecConfig.hevcConfig.chromaFormatIDC = 1;
  config.encodeCodecConfig.hevcConfig.useBFramesAsRef = NV_ENC_BFRAME_REF_MODE_MIDDLE;
  return NV_ENC_SUCCESS;
}

void adopt(Session& session, const NV_ENC_INITIALIZE_PARAMS* given) {
  require_version(given, NV_ENC_INITIALIZE_PARAMS_VER);
  require_version(given->encodeConfig, NV_ENC_CONFIG_VER);
  const NV_ENC_CONFIG& config = *given->encodeConfig;
  const NV_ENC_CONFIG_HEVC& hevc = config.encodeCodecConfig.hevcConfig;
  require(is_same(given->encodeGUID, NV_ENC_CODEC_HEVC_GUID), "the codec is HEVC");
  require(given->enableEncodeAsync == 0 && given->enablePTD == 1, "Linux is synchronous");
  require(given->tuningInfo != NV_ENC_TUNING_INFO_UNDEFINED, "a preset has a tuning");
  require(std::min(given->encodeWidth, given->encodeHeight) >= 144 &&
              given->encodeWidth <= given->maxEncodeWidth &&
              given->encodeHeight <= given->maxEncodeHeight &&
              std::max(given->maxEncodeWidth, given->maxEncodeHeight) <= 8192,
          "the size is in range");
  require(hevc.chromaFormatIDC == 3 &&
              is_same(config.profileGUID, NV_ENC_HEVC_PROFILE_FREXT_GUID) &&
              (depth_of(config) == 8 || depth_of(config) == 10),
          "4:4:4 has the range extensions' profile");
  require(config.frameIntervalP > 1 || hevc.useBFramesAsRef == NV_ENC_BFRAME_REF_MODE_DISABLED,
          "only B-frames that exist are references");
  require(config.rcParams.rateControlMode == NV_ENC_PARAMS_RC_CONSTQP &&
              config.rcParams.enableAQ == 0 && config.rcParams.constQP.qpIntra <= 51,
          "the QP is constant");
  session.parameters = *given;
  session.config = config;
  session.coder.reset();
}

NVENCSTATUS initialise(Session& session, NV_ENC_INITIALIZE_PARAMS* given) {
  require(!session.parameters, "a session is initialised once", NV_ENC_ERR_INVALID_CALL);
  adopt(session, given);
  return NV_ENC_SUCCESS;
}

NVENCSTATUS reconfigure(Session& session, NV_ENC_RECONFIGURE_PARAMS* given) {
  require_version(given, NV_ENC_RECONFIGURE_PARAMS_VER);
  if (state.fault == Fault::kCannotReconfigure) return NV_ENC_ERR_UNSUPPORTED_PARAM;
  const NV_ENC_INITIALIZE_PARAMS before = parameters_of(session);
  const NV_ENC_INITIALIZE_PARAMS& after = given->reInitEncodeParams;
  require(after.maxEncodeWidth == before.maxEncodeWidth &&
              after.maxEncodeHeight == before.maxEncodeHeight &&
              after.encodeConfig->gopLength == session.config.gopLength &&
              depth_of(*after.encodeConfig) == depth_of(session.config),
          "the largest size, the depth and the structure do not change");
  require(given->resetEncoder == 1 && given->forceIDR == 1, "a new size starts with a key picture");
  adopt(session, &after);
  return NV_ENC_SUCCESS;
}

NVENCSTATUS set_streams(Session& session, void* input, void* output) {
  parameters_of(session);
  require(input != nullptr && output != nullptr, "streams are given by their addresses");
  session.stream = static_cast<void**>(input);
  session.stream_value = *session.stream;
  return NV_ENC_SUCCESS;
}

NVENCSTATUS create_output(Session& session, NV_ENC_CREATE_BITSTREAM_BUFFER* given) {
  parameters_of(session);
  require_version(given, NV_ENC_CREATE_BITSTREAM_BUFFER_VER);
  auto output = std::make_unique<Output>();
  given->bitstreamBuffer = output.get();
  session.outputs[given->bitstreamBuffer] = std::move(output);
  return NV_ENC_SUCCESS;
}

Output& output_at(Session& session, void* handle) {
  require(session.outputs.contains(handle), "the output buffer is this session's");
  return *session.outputs[handle];
}

NVENCSTATUS destroy_output(Session& session, void* handle) {
  require(!output_at(session, handle).is_locked && session.is_flushed,
          "an output buffer is unlocked, and the stream ended, before it is destroyed");
  session.outputs.erase(handle);
  return NV_ENC_SUCCESS;
}

NVENCSTATUS register_resource(Session& session, NV_ENC_REGISTER_RESOURCE* given) {
  parameters_of(session);
  require_version(given, NV_ENC_REGISTER_RESOURCE_VER);
  const bool is_wide = depth_of(session.config) == 10;
  require(given->resourceType == NV_ENC_INPUT_RESOURCE_TYPE_CUDADEVICEPTR &&
              given->resourceToRegister != nullptr && given->bufferUsage == NV_ENC_INPUT_IMAGE,
          "an input is device memory");
  require(given->bufferFormat ==
              (is_wide ? NV_ENC_BUFFER_FORMAT_YUV444_10BIT : NV_ENC_BUFFER_FORMAT_YUV444),
          "an input has the session's format");
  require(given->pitch % 4 == 0 && given->pitch >= given->width * (is_wide ? 2 : 1),
          "a pitch is a multiple of 4 bytes that holds a line");
  if (session.context != nullptr) {
    constexpr int kMemoryPool = 17;
    void* pool = nullptr;
    from_cuda<int(void**, int, void*)>("cuPointerGetAttribute")(&pool, kMemoryPool,
                                                                given->resourceToRegister);
    require(pool == nullptr, "an input is not from a pool", NV_ENC_ERR_RESOURCE_REGISTER_FAILED);
  }
  auto resource = std::make_unique<Resource>(*given);
  given->registeredResource = resource.get();
  session.resources[given->registeredResource] = std::move(resource);
  return NV_ENC_SUCCESS;
}

Resource& registered_at(Session& session, void* handle) {
  require(session.resources.contains(handle), "the resource is registered",
          NV_ENC_ERR_RESOURCE_NOT_REGISTERED);
  return *session.resources[handle];
}

// A mapped handle is one byte past the registered one, so that neither passes for the other.
Resource& mapped_at(Session& session, void* handle) {
  Resource& resource = registered_at(session, static_cast<char*>(handle) - 1);
  require(resource.is_mapped, "the resource is mapped", NV_ENC_ERR_RESOURCE_NOT_MAPPED);
  return resource;
}

NVENCSTATUS unregister_resource(Session& session, void* handle) {
  require(!registered_at(session, handle).is_mapped, "a resource is unmapped before it goes");
  session.resources.erase(handle);
  return NV_ENC_SUCCESS;
}

NVENCSTATUS map(Session& session, NV_ENC_MAP_INPUT_RESOURCE* given) {
  require_version(given, NV_ENC_MAP_INPUT_RESOURCE_VER);
  Resource& resource = registered_at(session, given->registeredResource);
  require(!resource.is_mapped, "a resource is mapped once", NV_ENC_ERR_MAP_FAILED);
  require(session.context == nullptr || session.stream == nullptr ||
              from_cuda<int(void*)>("cuStreamQuery")(*session.stream) == 0,
          "a picture is finished before it is mapped");
  resource.is_mapped = true;
  given->mappedResource = reinterpret_cast<char*>(&resource) + 1;
  given->mappedBufferFmt = resource.given.bufferFormat;
  return NV_ENC_SUCCESS;
}

NVENCSTATUS unmap(Session& session, void* handle) {
  Resource& resource = mapped_at(session, handle);
  require(!resource.is_busy, "a picture's bytes are locked before it is unmapped");
  resource.is_mapped = false;
  return NV_ENC_SUCCESS;
}

std::vector<std::uint8_t> fetch(const Session& session, const NV_ENC_REGISTER_RESOURCE& input) {
  std::vector<std::uint8_t> planes(std::size_t{3} * input.pitch * input.height);
  if (session.context == nullptr) {
    std::memcpy(planes.data(), input.resourceToRegister, planes.size());
  } else {
    auto* copy = from_cuda<int(void*, void*, std::size_t)>("cuMemcpyDtoH_v2");
    require(copy(planes.data(), input.resourceToRegister, planes.size()) == 0,
            "an input is device memory that holds three planes");
  }
  for (std::size_t at = 0; depth_of(session.config) == 10 && at < planes.size(); at += 2) {
    const int sample =
        (planes[at] | planes[at + 1] << 8) >> (state.fault == Fault::kTakesLowBits ? 0 : 6);
    planes[at] = sample & 0xFF;
    planes[at + 1] = sample >> 8 & 3;
  }
  return planes;
}

std::vector<std::uint8_t> to_hevc(Session& session, const NV_ENC_REGISTER_RESOURCE& input,
                                  bool key) {
  std::vector<std::uint8_t> planes = fetch(session, input);
  const std::size_t plane = planes.size() / 3;
  ffmpeg::Picture picture{{planes.data(), &planes[plane], &planes[2 * plane]},
                          static_cast<int>(input.pitch),
                          static_cast<int>(input.width),
                          static_cast<int>(input.height),
                          depth_of(session.config)};
  if (state.fault == Fault::kSwapsPlanes) std::swap(picture.planes[1], picture.planes[2]);
  if (!session.coder) {
    const std::string options =
        "log-level=none:info=0:keyint=-1:scenecut=0:open-gop=0:bframes=0:rc-lookahead=0:ipratio=1:"
        "frame-threads=1:pools=none:qp=" +
        std::to_string(session.config.rcParams.constQP.qpIntra);
    session.coder.reset(software().open_encoder(picture, "ultrafast", options.c_str()),
                        software().close);
  }
  ffmpeg::Packet packet{};
  software().send_picture(session.coder.get(), &picture, key);
  software().receive_packet(session.coder.get(), packet);
  return {packet.data, packet.data + packet.size};
}

NVENCSTATUS encode(Session& session, NV_ENC_PIC_PARAMS* given) {
  const NV_ENC_INITIALIZE_PARAMS& parameters = parameters_of(session);
  require_version(given, NV_ENC_PIC_PARAMS_VER);
  session.is_flushed = (given->encodePicFlags & NV_ENC_PIC_FLAG_EOS) != 0;
  if (session.is_flushed) {
    require(given->inputBuffer == nullptr, "the end of a stream has no picture");
    return NV_ENC_SUCCESS;
  }
  Resource& input = mapped_at(session, given->inputBuffer);
  Output& output = output_at(session, given->outputBitstream);
  require(output.source == nullptr && !output.is_locked, "an output buffer is read before reuse");
  require(session.stream != nullptr && *session.stream == session.stream_value,
          "the session has a stream, whose address lasts");
  require(given->inputWidth == parameters.encodeWidth && given->inputWidth == input.given.width &&
              given->inputHeight == parameters.encodeHeight &&
              given->inputHeight == input.given.height && given->inputPitch == input.given.pitch &&
              given->bufferFmt == input.given.bufferFormat &&
              given->pictureStruct == NV_ENC_PIC_STRUCT_FRAME,
          "a picture is as its session and its resource are");
  if (session.config.frameIntervalP > 1 || session.config.rcParams.enableLookahead != 0 ||
      state.fault == Fault::kWantsMoreInput) {
    return NV_ENC_ERR_NEED_MORE_INPUT;
  }
  if (state.fault == Fault::kRunsOutOfBuffer) return NV_ENC_ERR_NOT_ENOUGH_BUFFER;
  const bool key = (given->encodePicFlags & NV_ENC_PIC_FLAG_FORCEIDR) != 0;
  require(!key || (given->encodePicFlags & NV_ENC_PIC_FLAG_OUTPUT_SPSPPS) != 0,
          "a key picture asks for the headers");
  output.bytes = to_hevc(session, input.given, key);
  output.source = &input;
  input.is_busy = true;
  ++state.pictures;
  return NV_ENC_SUCCESS;
}

NVENCSTATUS lock(Session& session, NV_ENC_LOCK_BITSTREAM* given) {
  require_version(given, NV_ENC_LOCK_BITSTREAM_VER);
  Output& output = output_at(session, given->outputBitstream);
  require(output.source != nullptr && given->doNotWait == 0, "only a finished picture is locked",
          NV_ENC_ERR_INVALID_CALL);
  std::exchange(output.source, nullptr)->is_busy = false;
  output.is_locked = true;
  given->bitstreamBufferPtr = output.bytes.data();
  given->bitstreamSizeInBytes = output.bytes.size();
  return NV_ENC_SUCCESS;
}

NVENCSTATUS unlock(Session& session, void* handle) {
  Output& output = output_at(session, handle);
  require(std::exchange(output.is_locked, false), "only a locked buffer is unlocked");
  std::ranges::fill(output.bytes, 0);
  return NV_ENC_SUCCESS;
}

NVENCSTATUS destroy(Session& session) {
  require(session.resources.empty() && session.outputs.empty() && session.is_flushed,
          "a session is flushed and emptied before it is destroyed", NV_ENC_ERR_INVALID_CALL);
  sessions.erase(&session);
  delete &session;
  --state.open_sessions;
  return NV_ENC_SUCCESS;
}

}  // namespace
}  // namespace widelane::test

extern "C" {

widelane::test::StandIn* widelane_stand_in() { return &widelane::test::state; }

NVENCSTATUS NVENCAPI NvEncodeAPIGetMaxSupportedVersion(std::uint32_t* version) {
  using namespace widelane::test;
  *version = state.fault == Fault::kOldDriver
                 ? 9 << 4 | 1
                 : NVENCAPI_MAJOR_VERSION << 4 | NVENCAPI_MINOR_VERSION;
  return NV_ENC_SUCCESS;
}

NVENCSTATUS NVENCAPI NvEncodeAPICreateInstance(NV_ENCODE_API_FUNCTION_LIST* functionList) {
  NV_ENCODE_API_FUNCTION_LIST* calls = functionList;
  using namespace widelane::test;
  return checked([&] {
    require_version(calls, NV_ENCODE_API_FUNCTION_LIST_VER);
    calls->nvEncOpenEncodeSessionEx = widelane::test::open;
    calls->nvEncGetEncodeCaps = entry<get_caps>;
    calls->nvEncGetEncodePresetGUIDs = entry<list_presets>;
    calls->nvEncGetEncodePresetConfigEx = entry<get_preset>;
    calls->nvEncInitializeEncoder = entry<initialise>;
    calls->nvEncReconfigureEncoder = entry<reconfigure>;
    calls->nvEncSetIOCudaStreams = entry<set_streams>;
    calls->nvEncCreateBitstreamBuffer = entry<create_output>;
    calls->nvEncDestroyBitstreamBuffer = entry<destroy_output>;
    calls->nvEncRegisterResource = entry<register_resource>;
    calls->nvEncUnregisterResource = entry<unregister_resource>;
    calls->nvEncMapInputResource = entry<map>;
    calls->nvEncUnmapInputResource = entry<unmap>;
    calls->nvEncEncodePicture = entry<encode>;
    calls->nvEncLockBitstream = entry<lock>;
    calls->nvEncUnlockBitstream = entry<unlock>;
    calls->nvEncDestroyEncoder = entry<destroy>;
    calls->nvEncGetLastErrorString = [](void*) { return "from the stand-in"; };
    return NV_ENC_SUCCESS;
  });
}
}
