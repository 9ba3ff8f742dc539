#include "codec/video/nvenc.hpp"

#include <utility>

#include "codec/video/nvenc_session.hpp"
#include "core/gpu.hpp"

namespace widelane::video {
namespace {

using Api = NV_ENCODE_API_FUNCTION_LIST;

GUID fastest_preset() { return NV_ENC_PRESET_P1_GUID; }

NV_ENC_BUFFER_FORMAT buffer_format(const PictureFormat& format) {
  return format.depth == 8 ? NV_ENC_BUFFER_FORMAT_YUV444 : NV_ENC_BUFFER_FORMAT_YUV444_10BIT;
}

void set_depth(NV_ENC_CONFIG_HEVC& hevc, u32 depth) {
#if NVENCAPI_MAJOR_VERSION * 100 + NVENCAPI_MINOR_VERSION >= 1202
  hevc.inputBitDepth = hevc.outputBitDepth = depth == 8 ? NV_ENC_BIT_DEPTH_8 : NV_ENC_BIT_DEPTH_10;
#else
  hevc.pixelBitDepthMinus8 = depth - 8;
#endif
}

// The encoder neither reorders nor delays pictures, so each packet can be read before the next
// picture is sent. The GOP structure is the same for all content, because a session cannot change
// it.
void configure(NV_ENC_CONFIG& config, const StreamSettings& settings) {
  config.profileGUID = NV_ENC_HEVC_PROFILE_FREXT_GUID;
  config.gopLength = NVENC_INFINITE_GOPLENGTH;
  config.frameIntervalP = 1;
  NV_ENC_RC_PARAMS& rate = config.rcParams;
  rate.rateControlMode = NV_ENC_PARAMS_RC_CONSTQP;
  const auto qp = static_cast<u32>(settings.qp);
  rate.constQP = {qp, qp, qp};
  rate.multiPass = NV_ENC_MULTI_PASS_DISABLED;
  rate.enableLookahead = 0;
  rate.enableAQ = 0;
  rate.enableTemporalAQ = 0;
  rate.zeroReorderDelay = 1;
  NV_ENC_CONFIG_HEVC& hevc = config.encodeCodecConfig.hevcConfig;
  hevc.idrPeriod = NVENC_INFINITE_GOPLENGTH;
  hevc.repeatSPSPPS = 1;
  hevc.useBFramesAsRef = NV_ENC_BFRAME_REF_MODE_DISABLED;
  hevc.chromaFormatIDC = 3;
  set_depth(hevc, settings.format.depth);
  // Full-range BT.601, given as the standard's numbers because the enum types differ between
  // versions of the headers.
  auto& vui = hevc.hevcVUIParameters;
  const auto set = [](auto& field, int value) { field = std::decay_t<decltype(field)>(value); };
  vui.videoSignalTypePresentFlag = vui.videoFullRangeFlag = vui.colourDescriptionPresentFlag = 1;
  set(vui.videoFormat, 5);
  set(vui.colourPrimaries, 2);
  set(vui.transferCharacteristics, 2);
  set(vui.colourMatrix, 6);
}

class NvencEncoder : public Encoder {
 public:
  explicit NvencEncoder(Device device)
      : Encoder(device), session_(std::make_unique<NvencSession>(device)) {}
  NvencEncoder(const NvencEncoder&) = delete;
  NvencEncoder& operator=(const NvencEncoder&) = delete;
  ~NvencEncoder() override {
    gpu::release_on(executor.device(), [this] { close(); });
  }

  [[nodiscard]] HevcEncoder name() const override { return HevcEncoder::kNvenc; }

  Planes start(const StreamSettings& settings, int /*threads*/) override {
    if (settings == settings_) return planes_;
    unregister();
    if (!reconfigure(settings)) initialise(settings);
    settings_ = settings;
    register_surface();
    return planes_;
  }

  void submit(bool key, Bytes& stream) override {
    // Mapping the input waits only for the default stream, so wait for the executor's stream here.
    executor.wait();
    NV_ENC_MAP_INPUT_RESOURCE map{};
    map.version = NV_ENC_MAP_INPUT_RESOURCE_VER;
    map.registeredResource = registered_;
    session_->require("map a picture", &Api::nvEncMapInputResource, &map);
    mapped_ = map.mappedResource;

    NV_ENC_PIC_PARAMS picture{};
    picture.version = NV_ENC_PIC_PARAMS_VER;
    picture.inputWidth = planes_.format.width;
    picture.inputHeight = planes_.format.height;
    picture.inputPitch = planes_.pitch;
    picture.inputBuffer = mapped_;
    picture.bufferFmt = map.mappedBufferFmt;
    picture.outputBitstream = output_;
    picture.pictureStruct = NV_ENC_PIC_STRUCT_FRAME;
    picture.frameIdx = pictures_;
    picture.inputTimeStamp = pictures_++;
    if (key) picture.encodePicFlags = NV_ENC_PIC_FLAG_FORCEIDR | NV_ENC_PIC_FLAG_OUTPUT_SPSPPS;
    session_->require("encode a picture", &Api::nvEncEncodePicture, &picture);
    collect(stream);
    session_->require("unmap a picture", &Api::nvEncUnmapInputResource,
                      std::exchange(mapped_, nullptr));
  }

  void finish(Bytes& /*stream*/) override {}

 private:
  struct Configuration {
    NV_ENC_PRESET_CONFIG preset{};
    NV_ENC_RECONFIGURE_PARAMS change{};
  };

  std::unique_ptr<Configuration> configuration_for(const StreamSettings& settings) const {
    auto made = std::make_unique<Configuration>();
    NV_ENC_INITIALIZE_PARAMS& parameters = made->change.reInitEncodeParams;
    parameters.version = NV_ENC_INITIALIZE_PARAMS_VER;
    parameters.encodeGUID = NV_ENC_CODEC_HEVC_GUID;
    parameters.presetGUID = fastest_preset();
    parameters.tuningInfo = NV_ENC_TUNING_INFO_LOW_LATENCY;
    parameters.encodeWidth = parameters.darWidth = settings.format.width;
    parameters.encodeHeight = parameters.darHeight = settings.format.height;
    parameters.maxEncodeWidth = largest_.width;
    parameters.maxEncodeHeight = largest_.height;
    parameters.frameRateNum = 30;
    parameters.frameRateDen = 1;
    parameters.enablePTD = 1;
    parameters.encodeConfig = &made->preset.presetCfg;
    made->preset.version = NV_ENC_PRESET_CONFIG_VER;
    made->preset.presetCfg.version = NV_ENC_CONFIG_VER;
    session_->require("give its preset", &Api::nvEncGetEncodePresetConfigEx, parameters.encodeGUID,
                      parameters.presetGUID, parameters.tuningInfo, &made->preset);
    configure(made->preset.presetCfg, settings);
    return made;
  }

  bool reconfigure(const StreamSettings& settings) {
    const PictureFormat& format = settings.format;
    if (format.depth != largest_.depth || format.width > largest_.width ||
        format.height > largest_.height) {
      return false;
    }
    const auto configuration = configuration_for(settings);
    configuration->change.version = NV_ENC_RECONFIGURE_PARAMS_VER;
    configuration->change.resetEncoder = 1;
    configuration->change.forceIDR = 1;
    return session_->attempt(&Api::nvEncReconfigureEncoder, &configuration->change) ==
           NV_ENC_SUCCESS;
  }

  // A session can be initialised only once, so open a new one. The old one is closed first, to stay
  // within the driver's limit on sessions.
  void initialise(const StreamSettings& settings) {
    if (is_initialised_) {
      close();
      session_ = std::make_unique<NvencSession>(executor.device());
    }
    if (!session_->offers(fastest_preset())) throw Unavailable("NVENC lacks the preset P1");
    const PictureFormat& format = settings.format;
    largest_ = {greater(format.width, kLargestTilePicture.width),
                greater(format.height, kLargestTilePicture.height), format.depth};
    session_->require("start a stream", &Api::nvEncInitializeEncoder,
                      &configuration_for(settings)->change.reInitEncodeParams);
    is_initialised_ = true;
    // The driver keeps these pointers. Without streams of their own, sessions would be serialised
    // on the default stream.
    auto* address = static_cast<NV_ENC_CUSTREAM_PTR>(&stream_);
    session_->require("take a CUDA stream", &Api::nvEncSetIOCudaStreams, address, address);
    NV_ENC_CREATE_BITSTREAM_BUFFER output{};
    output.version = NV_ENC_CREATE_BITSTREAM_BUFFER_VER;
    session_->require("make an output buffer", &Api::nvEncCreateBitstreamBuffer, &output);
    output_ = output.bitstreamBuffer;
    const u64 bytes = u64{3} * pitch() * largest_.height;
    // NVENC does not take memory from a stream-ordered pool.
    surface_ = executor.device().is_cuda() ? gpu::allocate_unpooled(bytes, executor.device())
                                           : executor.allocate(bytes);
  }

  [[nodiscard]] u32 pitch() const {
    constexpr u32 kAlignment = 512;
    return ceil_div(largest_.width * largest_.sample_bytes(), kAlignment) * kAlignment;
  }

  void register_surface() {
    planes_ = Planes::at(surface_.get(), pitch(), settings_.format, Alignment::kHigh);
    NV_ENC_REGISTER_RESOURCE resource{};
    resource.version = NV_ENC_REGISTER_RESOURCE_VER;
    resource.resourceType = NV_ENC_INPUT_RESOURCE_TYPE_CUDADEVICEPTR;
    resource.resourceToRegister = surface_.get();
    resource.width = planes_.format.width;
    resource.height = planes_.format.height;
    resource.pitch = planes_.pitch;
    resource.bufferFormat = buffer_format(planes_.format);
    resource.bufferUsage = NV_ENC_INPUT_IMAGE;
    session_->require("register a picture", &Api::nvEncRegisterResource, &resource);
    registered_ = resource.registeredResource;
  }

  void collect(Bytes& stream) const {
    NV_ENC_LOCK_BITSTREAM lock{};
    lock.version = NV_ENC_LOCK_BITSTREAM_VER;
    lock.outputBitstream = output_;
    session_->require("give a picture's bytes", &Api::nvEncLockBitstream, &lock);
    const auto unlock = [this](void* output) {
      session_->attempt(&Api::nvEncUnlockBitstream, output);
    };
    const std::unique_ptr<void, decltype(unlock)> locked(output_, unlock);
    const auto* bytes = static_cast<const std::byte*>(lock.bitstreamBufferPtr);
    stream.insert(stream.end(), bytes, bytes + lock.bitstreamSizeInBytes);
  }

  void unregister() {
    if (registered_ == nullptr) return;
    session_->attempt(&Api::nvEncUnregisterResource, std::exchange(registered_, nullptr));
  }

  /// Releases the session's resources. It is safe in any state that a failure can leave.
  void close() {
    if (std::exchange(is_initialised_, false)) {
      NV_ENC_PIC_PARAMS end{};
      end.version = NV_ENC_PIC_PARAMS_VER;
      end.encodePicFlags = NV_ENC_PIC_FLAG_EOS;
      session_->attempt(&Api::nvEncEncodePicture, &end);
    }
    if (mapped_ != nullptr) {
      session_->attempt(&Api::nvEncUnmapInputResource, std::exchange(mapped_, nullptr));
    }
    unregister();
    if (output_ != nullptr) {
      session_->attempt(&Api::nvEncDestroyBitstreamBuffer, std::exchange(output_, nullptr));
    }
    session_.reset();
    surface_.reset();
  }

  std::unique_ptr<NvencSession> session_;
  void* stream_ = executor.stream().handle;
  bool is_initialised_ = false;
  StreamSettings settings_;
  PictureFormat largest_;
  Scratch surface_;
  Planes planes_{};
  NV_ENC_REGISTERED_PTR registered_ = nullptr;
  NV_ENC_INPUT_PTR mapped_ = nullptr;
  NV_ENC_OUTPUT_PTR output_ = nullptr;
  u32 pictures_ = 0;
};

}  // namespace

u32 count_nvenc_engines(Device device) {
  const NvencSession session(device);
  if (session.capability(NV_ENC_CAPS_SUPPORT_YUV444_ENCODE) == 0 ||
      session.capability(NV_ENC_CAPS_SUPPORT_10BIT_ENCODE) == 0) {
    throw Unavailable("this GPU has no NVENC for HEVC 4:4:4 at 10 bits");
  }
  return greater(session.capability(NV_ENC_CAPS_NUM_ENCODER_ENGINES), 1);
}

std::unique_ptr<Encoder> nvenc_encoder(Device device) {
  return std::make_unique<NvencEncoder>(device);
}

}  // namespace widelane::video
