#include "codec/video/software.hpp"

#include <cstdlib>
#include <filesystem>
#include <new>

#include "codec/video/ffmpeg/module.hpp"
#include "core/shared_library.hpp"

namespace widelane::video {
namespace {

namespace fs = std::filesystem;
using ffmpeg::Result;
using Coder = std::unique_ptr<ffmpeg::Coder, void (*)(ffmpeg::Coder*)>;

// Beside this code, or where CMake or a wheel puts it when this code is the command.
fs::path find_module() {
  if (const char* named = std::getenv("WIDELANE_FFMPEG"); named != nullptr && *named != '\0') {
    return named;
  }
  const fs::path here = folder_of_this_code();
  const fs::path prefix = here.parent_path();
  std::vector<fs::path> folders{here, prefix / WIDELANE_LIBRARY_FOLDER, prefix / "lib",
                                prefix / "widelane"};
  std::error_code ignored;
  for (fs::directory_iterator entry(prefix / "lib", ignored), end; entry != end;
       entry.increment(ignored)) {
    if (!entry->path().filename().string().starts_with("python3")) continue;
    folders.push_back(entry->path() / "site-packages/widelane");
    folders.push_back(entry->path() / "dist-packages/widelane");
  }
  constexpr const char* kName = "libwidelane_ffmpeg.so";
  for (const fs::path& folder : folders) {
    if (fs::exists(folder / kName, ignored)) return folder / kName;
  }
  return kName;
}

const ffmpeg::Calls& calls() {
  static const ffmpeg::Calls& found = *[] {
    const SharedLibrary module(find_module());
    const ffmpeg::Calls* (*entry)() = nullptr;
    if (module.find(ffmpeg::kEntry, entry)) return entry();
    throw Unavailable(
        "the software video back end cannot be loaded (" + module.failure() +
        "). Install FFmpeg's libraries (apt install libavcodec-dev), and then install Widelane "
        "again");
  }();
  return found;
}

ffmpeg::Picture picture_of(const Planes& planes) {
  const auto plane = [&](u32 i) { return reinterpret_cast<u8*>(planes.data[i]); };
  return {{plane(0), plane(1), plane(2)},
          static_cast<int>(planes.pitch),
          static_cast<int>(planes.format.width),
          static_cast<int>(planes.format.height),
          static_cast<int>(planes.format.depth)};
}

struct Recipe {
  const char* preset;
  const char* options;
};

// No filter or search finds anything in tiles, and the largest blocks code them as well as any in
// half the time. Images keep the preset's B-frames.
Recipe recipe_for(Content content) {
  if (content == Content::kImages) return {"medium", ""};
  if (content == Content::kTiles) {
    return {"ultrafast",
            ":keyint=1:ipratio=1:bframes=0:rc-lookahead=0:frame-threads=1:deblock=0:signhide=1"
            ":min-cu-size=32"};
  }
  return {"ultrafast", ":keyint=-1:scenecut=0:bframes=0:rc-lookahead=0:frame-threads=1"};
}

class SoftwareEncoder : public Encoder {
 public:
  explicit SoftwareEncoder(Device device) : Encoder(device) {}

  [[nodiscard]] HevcEncoder name() const override { return HevcEncoder::kX265; }

  Planes start(const StreamSettings& settings, int threads) override {
    const PictureFormat& format = settings.format;
    const u32 pitch = format.width * format.sample_bytes();
    on_host_.resize(u64{3} * pitch * format.height);
    planes_ = Planes::at(on_host_.data(), pitch, format, Alignment::kLow);
    const Recipe recipe = recipe_for(settings.content);
    // The error is to be small, not pleasing, so no psychovisual tuning.
    const std::string options =
        "log-level=none:info=0:open-gop=0:psy-rd=0:psy-rdoq=0:qp=" + std::to_string(settings.qp) +
        ":pools=" + (threads > 1 ? std::to_string(threads) : "none:frame-threads=1") +
        recipe.options;
    coder_.reset();
    coder_.reset(calls().open_encoder(picture_of(planes_), recipe.preset, options.c_str()));
    if (!coder_) {
      throw Unavailable("x265 could not open an encoder for 4:4:4 at " +
                        std::to_string(format.depth) + " bits");
    }
    if (!desk.device().is_cuda()) return planes_;
    on_gpu_ = desk.allocate(on_host_.size());
    return Planes::at(on_gpu_.get(), pitch, format, Alignment::kLow);
  }

  void submit(bool key, Bytes& stream) override {
    if (on_gpu_) desk.copy(on_host_.data(), on_gpu_.get(), on_host_.size());
    desk.wait();
    const ffmpeg::Picture picture = picture_of(planes_);
    send(&picture, key, stream);
  }

  void finish(Bytes& stream) override { send(nullptr, false, stream); }

 private:
  void send(const ffmpeg::Picture* picture, bool key, Bytes& stream) {
    Result result =
        calls().send_picture(coder_.get(), picture, key) ? Result::kReady : Result::kFailed;
    for (ffmpeg::Packet packet{}; result == Result::kReady;) {
      const auto bytes = std::as_bytes(std::span(packet.data, packet.size));
      stream.insert(stream.end(), bytes.begin(), bytes.end());
      result = calls().receive_packet(coder_.get(), packet);
    }
    if (result != Result::kNothingYet) throw Error("x265 could not encode a picture");
  }

  Coder coder_{nullptr, calls().close};
  Bytes on_host_;
  Scratch on_gpu_;
  Planes planes_{};
};

class SoftwareDecoder : public Decoder {
 public:
  explicit SoftwareDecoder(Device device) : Decoder(device) {}

  void start(const PictureFormat& format, Content content, int threads) override {
    format_ = format;
    coder_.reset(calls().open_decoder(
        picture_of({.data = {}, .pitch = 0, .format = format, .alignment = {}}), threads,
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
        shared[i] = desk.share(std::as_bytes(std::span(picture.planes[i], planes.plane_bytes())));
        planes.data[i] = shared[i].get();
      }
      show(planes);
      desk.wait();
    }
  }

 private:
  Coder coder_{nullptr, calls().close};
  PictureFormat format_;
};

}  // namespace

std::unique_ptr<Encoder> software_encoder(Device device) {
  if (!calls().has_encoder()) {
    throw Unavailable("this FFmpeg was built without libx265; install one that has it");
  }
  return std::make_unique<SoftwareEncoder>(device);
}

std::unique_ptr<Decoder> software_decoder(Device device) {
  return std::make_unique<SoftwareDecoder>(device);
}

}  // namespace widelane::video
