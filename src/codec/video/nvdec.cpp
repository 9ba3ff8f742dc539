#include "codec/video/nvdec.hpp"

#include <ffnvcodec/dynlink_cuda.h>
// This header needs the types of the one above.
#include <ffnvcodec/dynlink_nvcuvid.h>

#include <exception>
#include <utility>

#include "codec/video/settings.hpp"
#include "core/gpu.hpp"
#include "core/shared_library.hpp"

namespace widelane::video {
namespace {

struct Calls {
  tcuvidGetDecoderCaps* get_caps;
  tcuvidCreateDecoder* create_decoder;
  tcuvidReconfigureDecoder* reconfigure;
  tcuvidDestroyDecoder* destroy_decoder;
  tcuvidDecodePicture* decode_picture;
  tcuvidGetDecodeStatus* get_status;
  tcuvidMapVideoFrame64* map;
  tcuvidUnmapVideoFrame64* unmap;
  tcuvidCreateVideoParser* create_parser;
  tcuvidParseVideoData* parse;
  tcuvidDestroyVideoParser* destroy_parser;
};

Calls load_calls() {
  const SharedLibrary library(settings.nvdec_library);
  Calls calls{};
  if (library.find("cuvidGetDecoderCaps", calls.get_caps) &&
      library.find("cuvidCreateDecoder", calls.create_decoder) &&
      library.find("cuvidReconfigureDecoder", calls.reconfigure) &&
      library.find("cuvidDestroyDecoder", calls.destroy_decoder) &&
      library.find("cuvidDecodePicture", calls.decode_picture) &&
      library.find("cuvidGetDecodeStatus", calls.get_status) &&
      library.find("cuvidMapVideoFrame64", calls.map) &&
      library.find("cuvidUnmapVideoFrame64", calls.unmap) &&
      library.find("cuvidCreateVideoParser", calls.create_parser) &&
      library.find("cuvidParseVideoData", calls.parse) &&
      library.find("cuvidDestroyVideoParser", calls.destroy_parser)) {
    return calls;
  }
  throw Unavailable(missing_driver_library(library));
}

void require(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  throw Unavailable(std::string("NVDEC could not ") + action + ": CUDA status " +
                    std::to_string(status));
}

cudaVideoSurfaceFormat surface_format(u32 depth) {
  return depth == 8 ? cudaVideoSurfaceFormat_YUV444 : cudaVideoSurfaceFormat_YUV444_16Bit;
}

PictureFormat format_of(const CUVIDEOFORMAT& sequence) {
  const auto& area = sequence.display_area;
  const bool is_444 = sequence.chroma_format == cudaVideoChromaFormat_444 &&
                      sequence.bit_depth_chroma_minus8 == sequence.bit_depth_luma_minus8;
  return {static_cast<u32>(area.right - area.left), static_cast<u32>(area.bottom - area.top),
          is_444 ? 8U + sequence.bit_depth_luma_minus8 : 0};
}

class NvdecDecoder : public Decoder {
 public:
  explicit NvdecDecoder(Device device) : Decoder(device) {}
  NvdecDecoder(const NvdecDecoder&) = delete;
  NvdecDecoder& operator=(const NvdecDecoder&) = delete;
  ~NvdecDecoder() override {
    gpu::release_on(executor.device(), [this] {
      parser_.reset();
      decoder_.reset();
    });
  }

  // A parser carries state from one stream into the next, so each stream gets a new one.
  void start(const PictureFormat& format, Content content) override {
    format_ = format;
    is_live_ = content == Content::kLive;
    CUVIDPARSERPARAMS parameters{};
    parameters.CodecType = cudaVideoCodec_HEVC;
    parameters.ulMaxNumDecodeSurfaces = 1;  // The sequence callback returns the real number.
    parameters.pUserData = this;
    parameters.pfnSequenceCallback = callback<CUVIDEOFORMAT, &NvdecDecoder::on_sequence>;
    parameters.pfnDecodePicture = callback<CUVIDPICPARAMS, &NvdecDecoder::on_picture>;
    parameters.pfnDisplayPicture = callback<CUVIDPARSERDISPINFO, &NvdecDecoder::on_display>;
    parser_.reset();
    CUvideoparser made = nullptr;
    require(calls_.create_parser(&made, &parameters), "create a parser");
    parser_.reset(made);
  }

  void decode(std::span<const std::byte> stream, const Show& show) override {
    show_ = &show;
    CUVIDSOURCEDATAPACKET packet{};
    packet.flags = is_live_ ? CUVID_PKT_ENDOFPICTURE : CUVID_PKT_ENDOFSTREAM;
    packet.payload = reinterpret_cast<const u8*>(stream.data());
    packet.payload_size = stream.size();
    const CUresult status = calls_.parse(parser_.get(), &packet);
    if (failure_) std::rethrow_exception(failure_);
    if (status != CUDA_SUCCESS) refuse_stream();
  }

 private:
  using Handle = std::unique_ptr<void, CUresult (*)(void*)>;

  /// Wraps a callback so that no exception unwinds through the driver. Returning zero stops the
  /// parser.
  template <class Argument, int (NvdecDecoder::*kMethod)(Argument&)>
  static int CUDAAPI callback(void* user, Argument* argument) {
    auto& self = *static_cast<NvdecDecoder*>(user);
    try {
      if (self.failure_) return 0;
      return argument == nullptr ? 1 : (self.*kMethod)(*argument);
    } catch (...) {
      self.failure_ = std::current_exception();
      return 0;
    }
  }

  /// Returns the number of surfaces.
  int on_sequence(CUVIDEOFORMAT& sequence) {
    constexpr u32 kLargestBlock = 64;
    constexpr u32 kMostSurfaces = 32;
    require_format(format_of(sequence), format_);
    if (sequence.display_area.left != 0 || sequence.display_area.top != 0 ||
        sequence.coded_width - format_.width >= kLargestBlock ||
        sequence.coded_height - format_.height >= kLargestBlock ||
        sequence.min_num_decode_surfaces > kMostSurfaces) {
      refuse_stream();
    }
    CUVIDDECODECREATEINFO wanted{};
    wanted.CodecType = cudaVideoCodec_HEVC;
    wanted.ChromaFormat = cudaVideoChromaFormat_444;
    wanted.bitDepthMinus8 = format_.depth - 8;
    wanted.OutputFormat = surface_format(format_.depth);
    wanted.ulCreationFlags = cudaVideoCreate_PreferCUVID;
    wanted.ulWidth = sequence.coded_width;
    wanted.ulHeight = sequence.coded_height;
    wanted.ulTargetWidth = format_.width;
    wanted.ulTargetHeight = format_.height;
    wanted.display_area.right = static_cast<short>(format_.width);
    wanted.display_area.bottom = static_cast<short>(format_.height);
    wanted.ulNumDecodeSurfaces = greater<u32>(sequence.min_num_decode_surfaces, 2);
    wanted.ulNumOutputSurfaces = 1;
    if (!adapt_to(wanted)) create(wanted);
    return static_cast<int>(created_.ulNumDecodeSurfaces);
  }

  bool adapt_to(const CUVIDDECODECREATEINFO& wanted) {
    if (!decoder_ || wanted.bitDepthMinus8 != created_.bitDepthMinus8 ||
        wanted.ulWidth > created_.ulMaxWidth || wanted.ulHeight > created_.ulMaxHeight ||
        wanted.ulNumDecodeSurfaces > created_.ulNumDecodeSurfaces) {
      return false;
    }
    CUVIDRECONFIGUREDECODERINFO change{};
    change.ulWidth = wanted.ulWidth;
    change.ulHeight = wanted.ulHeight;
    change.ulTargetWidth = wanted.ulTargetWidth;
    change.ulTargetHeight = wanted.ulTargetHeight;
    change.ulNumDecodeSurfaces = created_.ulNumDecodeSurfaces;
    change.display_area.right = wanted.display_area.right;
    change.display_area.bottom = wanted.display_area.bottom;
    if (sizes_of(change) == sizes_) return true;
    sizes_ = sizes_of(change);
    return calls_.reconfigure(decoder_.get(), &change) == CUDA_SUCCESS;
  }

  void create(const CUVIDDECODECREATEINFO& wanted) {
    decoder_.reset();
    created_ = wanted;
    created_.ulMaxWidth = greater<u32>(wanted.ulWidth, kLargestTilePicture.width);
    created_.ulMaxHeight = greater<u32>(wanted.ulHeight, kLargestTilePicture.height);
    CUvideodecoder made = nullptr;
    require(calls_.create_decoder(&made, &created_), "create a decoder");
    decoder_.reset(made);
    sizes_ = sizes_of(wanted);
  }

  template <class Info>
  static std::array<u64, 4> sizes_of(const Info& info) {
    return {info.ulWidth, info.ulHeight, info.ulTargetWidth, info.ulTargetHeight};
  }

  int on_picture(CUVIDPICPARAMS& picture) {
    if (!decoder_) refuse_stream();
    const CUresult result = calls_.decode_picture(decoder_.get(), &picture);
    // CUDA_ERROR_OUT_OF_MEMORY, which the headers do not name. It does not mean that the stream is
    // bad.
    constexpr int kOutOfMemory = 2;
    if (static_cast<int>(result) == kOutOfMemory) require(result, "decode a picture");
    if (result != CUDA_SUCCESS) refuse_stream();
    return 1;
  }

  int on_display(CUVIDPARSERDISPINFO& picture) {
    CUVIDPROCPARAMS parameters{};
    parameters.progressive_frame = 1;
    parameters.output_stream = static_cast<CUstream>(executor.stream().handle);
    unsigned long long address = 0;
    unsigned pitch = 0;
    require(calls_.map(decoder_.get(), picture.picture_index, &address, &pitch, &parameters),
            "hand over a picture");
    const auto unmap = [&](std::byte*) {
      gpu::drain(executor.device(), executor.stream());
      calls_.unmap(decoder_.get(), address);
    };
    const std::unique_ptr<std::byte, decltype(unmap)> mapped(reinterpret_cast<std::byte*>(address),
                                                             unmap);
    (*show_)(Planes::at(mapped.get(), pitch, format_, Alignment::kHigh));
    executor.wait();
    CUVIDGETDECODESTATUS found{};
    if (calls_.get_status(decoder_.get(), picture.picture_index, &found) == CUDA_SUCCESS &&
        found.decodeStatus >= cuvidDecodeStatus_Error) {
      refuse_stream();
    }
    return 1;
  }

  const Calls calls_ = load_calls();
  Handle decoder_{nullptr, calls_.destroy_decoder};
  Handle parser_{nullptr, calls_.destroy_parser};
  CUVIDDECODECREATEINFO created_{};
  std::array<u64, 4> sizes_{};
  PictureFormat format_;
  bool is_live_ = false;
  const Show* show_ = nullptr;
  std::exception_ptr failure_;
};

}  // namespace

u32 count_nvdec_engines() {
  const Calls calls = load_calls();
  CUVIDDECODECAPS caps{};
  for (const u32 depth : {8U, 10U}) {
    caps = {};
    caps.eCodecType = cudaVideoCodec_HEVC;
    caps.eChromaFormat = cudaVideoChromaFormat_444;
    caps.nBitDepthMinus8 = depth - 8;
    require(calls.get_caps(&caps), "tell what it supports");
    if (caps.bIsSupported == 0 || (caps.nOutputFormatMask >> surface_format(depth) & 1) == 0) {
      throw Unavailable("this GPU has no NVDEC for HEVC 4:4:4");
    }
  }
  return greater<u32>(caps.nNumNVDECs, 1);
}

std::unique_ptr<Decoder> nvdec_decoder(Device device) {
  return std::make_unique<NvdecDecoder>(device);
}

}  // namespace widelane::video
