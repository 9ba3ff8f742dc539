// Stands in for NVENC and NVDEC in a build without the component `video`.
#include "codec/video/nvdec.hpp"
#include "codec/video/nvenc.hpp"

namespace widelane::video {
namespace {

[[noreturn]] void refuse_engines() {
  throw Unavailable(
      "this Widelane was built without the component video, so it cannot use NVENC or NVDEC");
}

}  // namespace

u32 count_nvenc_engines(Device) { refuse_engines(); }
std::unique_ptr<Encoder> nvenc_encoder(Device) { refuse_engines(); }
u32 count_nvdec_engines() { refuse_engines(); }
std::unique_ptr<Decoder> nvdec_decoder(Device) { refuse_engines(); }

}  // namespace widelane::video
