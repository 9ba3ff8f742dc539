#include <new>

#include "codec/video/software.hpp"
#include "codec/video/software_module.hpp"

namespace widelane::video {
namespace {

using ffmpeg::Result;

class SoftwareDecoder : public Decoder {
 public:
  explicit SoftwareDecoder(Device device) : Decoder(device) {}

  void start(const PictureFormat& format, Content content) override {
    format_ = format;
    coder_.reset(calls().open_decoder(
        picture_of({.data = {}, .pitch = 0, .format = format, .alignment = {}}),
        content == Content::kLive));
    if (!coder_) throw Unavailable("FFmpeg could not open an HEVC decoder");
  }

  void decode(std::span<const std::byte> stream, const Show& show) override {
    ffmpeg::Packet input{reinterpret_cast<const u8*>(stream.data()), stream.size()};
    for (ffmpeg::Picture picture{};;) {
      const Result result = calls().receive_picture(coder_.get(), input, picture);
      if (result == Result::kNothingYet) return;
      PictureFormat found{static_cast<u32>(picture.width), static_cast<u32>(picture.height),
                          static_cast<u32>(picture.depth)};
      if (result != Result::kReady) found.depth = format_.depth;
      if (found.width > 0) require_format(found, format_);
      if (result == Result::kNoMemory) throw std::bad_alloc();
      if (result == Result::kFailed) refuse_stream();
      Planes planes{{}, static_cast<u32>(picture.pitch), format_, Alignment::kLow};
      Scratch shared[3];
      for (u32 i = 0; i < 3; ++i) {
        shared[i] =
            executor.upload(std::as_bytes(std::span(picture.planes[i], planes.plane_bytes())));
        planes.data[i] = shared[i].get();
      }
      show(planes);
      executor.wait();
    }
  }

 private:
  FfmpegHandle coder_{nullptr, calls().close};
  PictureFormat format_;
};

}  // namespace

std::unique_ptr<Decoder> software_decoder(Device device) {
  return std::make_unique<SoftwareDecoder>(device);
}

}  // namespace widelane::video
