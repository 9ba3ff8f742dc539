#include "codec/video/engines.hpp"

#include <cstdlib>
#include <map>

#include "codec/video/nvdec.hpp"
#include "codec/video/nvenc.hpp"
#include "codec/video/self_test.hpp"
#include "codec/video/software.hpp"
#include "core/gpu.hpp"
#include "core/units.hpp"
#include "widelane/video.hpp"

namespace widelane::video {
namespace {

// The engines found on each device. It is never destroyed, because CUDA may shut down before static
// objects do.
template <class Session>
struct EngineCache {
  struct Entry {
    Engines<Session> engines;
    std::chrono::steady_clock::time_point good_until;
  };
  std::mutex mutex;
  std::map<int, Entry> by_device;

  static EngineCache& get() {
    static EngineCache& found = *new EngineCache;
    return found;
  }
};

bool is_software_asked_for() {
  const char* text = std::getenv("WIDELANE_VIDEO");
  const std::string choice = fold_case(text == nullptr ? "" : text);
  if (choice.empty() || choice == "auto" || choice == "software") return choice == "software";
  throw Error("WIDELANE_VIDEO is '" + std::string(text) + "'; it must be auto or software");
}

template <class Session, class Find>
Engines<Session> cached_engines(Device device, Find find) {
  using Clock = std::chrono::steady_clock;
  if (is_software_asked_for()) return {.obstacle = "WIDELANE_VIDEO asks for software"};
  const std::lock_guard lock(EngineCache<Session>::get().mutex);
  auto& [engines, good_until] = EngineCache<Session>::get().by_device[device.index];
  if (Clock::now() < good_until) return engines;
  auto until = Clock::time_point::max();
  try {
    engines = find();
  } catch (const Unavailable& error) {
    engines = {.obstacle = error.what()};
    if (dynamic_cast<const NoSession*>(&error) != nullptr) {
      until = Clock::now() + settings.pause_after_refusal;
    }
  }
  good_until = until;
  return engines;
}

template <class Session>
VideoBackEnd back_end_of(Device device, Engines<Session> (*find)(Device), const char* engine,
                         const char* software) {
  const gpu::Scope scope(device);
  const Engines<Session> engines = find(device);
  if (engines.pool) return {engine, static_cast<int>(engines.count)};
  try {
    Engines<Session>::fall_back(device, engines.obstacle);
    return {software, 0, engines.obstacle};
  } catch (const Unavailable& error) {
    return {"", 0, error.what()};
  }
}

}  // namespace

template <class Session>
std::unique_ptr<Session> Engines<Session>::fall_back(Device device, const std::string& reason) {
  try {
    if constexpr (std::is_same_v<Session, Encoder>) {
      return software_encoder(device);
    } else {
      return software_decoder(device);
    }
  } catch (const Unavailable& error) {
    throw Unavailable(reason.empty() ? error.what() : reason + "; and " + error.what());
  }
}

template <class Session>
void Engines<Session>::with_session(Device device, const std::function<void(Session&)>& use) const {
  std::string reason = obstacle;
  try {
    if (pool) return pool->with_session(use);
  } catch (const Unavailable& error) {
    reason = error.what();
  }
  use(*fall_back(device, reason));
}

template <class Session>
std::unique_ptr<Session> Engines<Session>::own_session(Device device) const {
  try {
    if (pool) return pool->own_session();
  } catch (const Unavailable& error) {
    return fall_back(device, error.what());
  }
  return fall_back(device, obstacle);
}

template struct Engines<Encoder>;
template struct Engines<Decoder>;

Engines<Encoder> encoders_of(Device device) {
  if (!device.is_cuda() && !settings.nvenc_on_host) return {};
  return cached_engines<Encoder>(device, [device]() -> Engines<Encoder> {
    const u32 count = count_nvenc_engines(device);
    test_encoder(*nvenc_encoder(device));
    return {count,
            std::make_shared<Pool<Encoder>>(count, [device] { return nvenc_encoder(device); })};
  });
}

Engines<Decoder> decoders_of(Device device) {
  if (!device.is_cuda()) return {};
  return cached_engines<Decoder>(device, [device]() -> Engines<Decoder> {
    const u32 count = count_nvdec_engines();
    // Two sessions for each engine let it decode one picture while another is being read.
    return {count,
            std::make_shared<Pool<Decoder>>(2 * count, [device] { return nvdec_decoder(device); })};
  });
}

void forget_engines() {
  const std::scoped_lock lock(EngineCache<Encoder>::get().mutex, EngineCache<Decoder>::get().mutex);
  EngineCache<Encoder>::get().by_device.clear();
  EngineCache<Decoder>::get().by_device.clear();
}

}  // namespace widelane::video

namespace widelane {

VideoBackEnd video_encoder_of(Device device) {
  return video::back_end_of(device, video::encoders_of, "NVENC", "x265");
}

VideoBackEnd video_decoder_of(Device device) {
  return video::back_end_of(device, video::decoders_of, "NVDEC", "FFmpeg");
}

}  // namespace widelane
