#include <pthread.h>

#include <algorithm>
#include <list>
#include <mutex>

#include "codec/video/software.hpp"
#include "codec/video/software_module.hpp"

namespace widelane::video {
namespace {

using ffmpeg::Result;

struct Recipe {
  PictureFormat format;
  std::string preset;
  std::string options;

  bool operator==(const Recipe&) const = default;
};

Recipe recipe_for(const StreamSettings& settings, int threads) {
  // The goal is a small numerical error, not a pleasing picture, so psychovisual tuning is off. SAO
  // stays on, because without it x265 3.5 leaks that filter's buffers.
  const std::string shared = "log-level=none:info=0:open-gop=0:psy-rd=0:psy-rdoq=0:sao=1:pools=" +
                             (threads > 1 ? std::to_string(threads) : "none:frame-threads=1");
  const std::string constant = shared + ":qp=" + std::to_string(settings.qp);
  const std::string at_once = constant + ":bframes=0:rc-lookahead=0:frame-threads=1";
  const std::string alone = at_once + ":keyint=1:ipratio=1";
  switch (settings.content) {
    case Content::kTiles:
      // Tiles are like noise, so searching for predictions gains nothing, and using only the
      // largest blocks halves the time.
      return {settings.format, "ultrafast", alone + ":no-deblock=1:signhide=1:min-cu-size=32"};
    case Content::kImage:
      return {settings.format, "medium", alone};
    case Content::kLive:
      return {settings.format, "ultrafast", at_once + ":keyint=-1:scenecut=0"};
    case Content::kStack:
      break;
  }
  // In constant-quality (CRF) mode, x265 spends more bits on what later pictures are predicted
  // from. It codes the rest at a QP that is this much above the CRF.
  constexpr int kQualityBelowQp = 5;
  const int quality = settings.qp - kQualityBelowQp;
  return {settings.format, "medium",
          quality < 0 ? constant : shared + ":aq-strength=0:crf=" + std::to_string(quality)};
}

/// A pool of idle encoders for single pictures. Those buffer nothing, so they can be reused.
/// Opening x265 takes longer than coding a small picture, and version 3.5 leaks a kilobyte each
/// time.
class IdleEncoderPool {
 public:
  // Never destroyed, so that no thread of x265 is joined while the process exits.
  static IdleEncoderPool& get() {
    static IdleEncoderPool* pool = [] {
      // A forked child has none of the encoders' threads, so it starts with an empty pool.
      pthread_atfork(nullptr, nullptr, [] { pool = new IdleEncoderPool; });
      return new IdleEncoderPool;
    }();
    return *pool;
  }

  FfmpegHandle take(const Recipe& recipe) {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find(idle_, recipe, &Idle::first);
    if (found == idle_.end()) return {nullptr, calls().close};
    FfmpegHandle coder = std::move(found->second);
    pixels_ -= recipe.format.pixels();
    idle_.erase(found);
    return coder;
  }

  void put(const Recipe& recipe, FfmpegHandle coder) {
    constexpr u32 kMostPixels = 4 << 20;
    constexpr std::size_t kMostEncoders = 8;
    const std::lock_guard lock(mutex_);
    idle_.emplace_front(recipe, std::move(coder));
    pixels_ += recipe.format.pixels();
    while (pixels_ > kMostPixels || idle_.size() > kMostEncoders) {
      pixels_ -= idle_.back().first.format.pixels();
      idle_.pop_back();
    }
  }

 private:
  using Idle = std::pair<Recipe, FfmpegHandle>;

  std::mutex mutex_;
  std::list<Idle> idle_;
  u32 pixels_ = 0;
};

class SoftwareEncoder : public Encoder {
 public:
  explicit SoftwareEncoder(Device device) : Encoder(device) {}

  [[nodiscard]] HevcEncoder name() const override { return HevcEncoder::kX265; }

  Planes start(const StreamSettings& settings, int threads) override {
    const PictureFormat& format = settings.format;
    const u32 pitch = format.width * format.sample_bytes();
    on_host_.resize(u64{3} * pitch * format.height);
    planes_ = Planes::at(on_host_.data(), pitch, format, Alignment::kLow);
    recipe_ = recipe_for(settings, threads);
    is_lone_ = settings.content == Content::kTiles || settings.content == Content::kImage;
    coder_ = IdleEncoderPool::get().take(recipe_);
    if (!coder_) {
      coder_.reset(calls().open_encoder(picture_of(planes_), recipe_.preset.c_str(),
                                        recipe_.options.c_str()));
    }
    if (!coder_) {
      throw Unavailable("x265 could not open an encoder for 4:4:4 at " +
                        std::to_string(format.depth) + " bits");
    }
    if (!executor.device().is_cuda()) return planes_;
    on_gpu_ = executor.allocate(on_host_.size());
    return Planes::at(on_gpu_.get(), pitch, format, Alignment::kLow);
  }

  void submit(bool key, Bytes& stream) override {
    if (on_gpu_) executor.copy(on_host_.data(), on_gpu_.get(), on_host_.size());
    executor.wait();
    const ffmpeg::Picture picture = picture_of(planes_);
    const std::size_t before = stream.size();
    send(&picture, key, stream);
    is_empty_ = is_lone_ && stream.size() > before;
  }

  void finish(Bytes& stream) override {
    if (is_empty_) {
      IdleEncoderPool::get().put(recipe_, std::move(coder_));
    } else {
      send(nullptr, false, stream);
    }
  }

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

  FfmpegHandle coder_{nullptr, calls().close};
  Recipe recipe_;
  bool is_lone_ = false;
  bool is_empty_ = false;  // Whether the only picture has been output, so that nothing is buffered.
  Bytes on_host_;
  Scratch on_gpu_;
  Planes planes_{};
};

}  // namespace

std::unique_ptr<Encoder> software_encoder(Device device) {
  if (!calls().has_encoder()) {
    throw Unavailable("this FFmpeg was built without libx265; install one that has it");
  }
  return std::make_unique<SoftwareEncoder>(device);
}

}  // namespace widelane::video
