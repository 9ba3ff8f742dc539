#include "link/estimates.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdio>
#include <map>
#include <mutex>
#include <set>

#include "codec/job.hpp"
#include "core/clock.hpp"
#include "core/streams.hpp"
#include "link/tuning.hpp"
#include "link/variables.hpp"
#include "widelane/link.hpp"

namespace widelane {
namespace {

using Coding = TransferKind::Coding;

// No link is slow enough for coding to pay below this, so small tensors never wait for a
// measurement.
constexpr u64 kLeastBytes = 256 << 10;
// A smaller transfer's time says more about the host than about the link or the GPU.
constexpr u64 kLeastTimedBytes = 8 << 20;
// Timing a transfer adds up to 30 us to it, so on a calm link only one in this many is timed. It is
// a prime, so that a caller who repeats a few kinds of transfer in turn has each of them timed.
constexpr u32 kSamplePeriod = 7;
// A delay below this is a pipeline's own latency, and no sign of a model that holds the SMs.
constexpr double kLeastStall = 200e-6;
constexpr double kLongestStall = 20e-3;

// What is assumed before any transfer has been seen, by Number: a cautious ratio, a pipeline's
// latency, and the speed of one SM. They are rounded from bench_link on an H100.
struct Prior {
  double ratio, idle_seconds, bytes_per_second;
};
constexpr std::array<Prior, 5> kPriors{{{1.0, 1300e-6, 0.4e9},
                                        {1.15, 35e-6, 8e9},
                                        {1.45, 35e-6, 8e9},
                                        {1.15, 35e-6, 8e9},
                                        {1.1, 40e-6, 6e9}}};

const Prior& prior_of(Number number) { return kPriors[static_cast<u8>(number)]; }

/// A delay that returns to its prior within seconds unless it is observed again. So a codec that
/// contention has ruled out is tried once more, and a deep ring does not outlast the model's work.
struct FadingDelay {
  double seconds = 0, seen_at = -1e9;

  [[nodiscard]] double get(double prior) const {
    const double age = now() - seen_at;
    return seconds == prior || age > 60 ? prior : prior + (seconds - prior) * std::exp(-age / 2);
  }
};

struct LinkState {
  double speed = 0;
  FadingDelay stall;
  double stalled_at = -1e9;
  bool has_stalled = false;
  u32 calls = 0;
};

struct Estimates {
  static Estimates& get() {
    static auto& estimates = *new Estimates;  // Transfers may outlast static objects.
    return estimates;
  }

  LinkState& link(Device source, Device target) { return links[{source.index, target.index}]; }
  FadingDelay& idle(const TransferKind& kind) {
    return idles[{kind.source.index, kind.target.index, kind.is_queued, kind.coding, kind.number,
                  static_cast<int>(std::bit_width(kind.tensor_bytes))}];
  }
  // Bounded's ratios are kept apart, because they say nothing of what `auto` would gain.
  double& ratio(Number number, bool is_exact) {
    return ratios.try_emplace({number, is_exact}, prior_of(number).ratio).first->second;
  }

  std::mutex mutex;
  std::map<std::pair<int, int>, LinkState> links;
  std::map<std::tuple<int, int, bool, Coding, Number, int>, FadingDelay> idles;
  std::map<std::pair<Number, bool>, double> ratios;
  std::set<std::pair<int, DType>> loaded;
};

double prior_idle_seconds(const TransferKind& kind) {
  const int coding_ends = int{kind.source.is_cuda()} + int{kind.target.is_cuda()};
  return kind.coding == Coding::kRaw ? 0 : prior_of(kind.number).idle_seconds * coding_ends;
}

double codec_speed(const TransferKind& kind) {
  const gpu::Scope scope(kind.source.is_cuda() ? kind.source : kind.target);
  return prior_of(kind.coding == Coding::kRaw ? Number::kBFloat16 : kind.number).bytes_per_second *
         gpu::multiprocessors();
}

// CUDA loads a kernel at its first launch, and waits for the whole device to do so. That must not
// happen much later, beside a model, just because `auto` has changed its mind.
void load_both_codecs(Device device, DType dtype) {
  {
    const std::lock_guard lock(Estimates::get().mutex);
    if (!Estimates::get().loaded.emplace(device.index, dtype).second) return;
  }
  constexpr u64 kPart = 256 << 10;
  const DeviceStream on = utility_stream(device);
  const gpu::Scope scope(device);
  const gpu::Memory memory = gpu::allocate(4 * kPart, device, on.stream, gpu::Lifetime::kLasting);
  gpu::clear(memory.get(), 4 * kPart, on.stream);
  for (const Codec& codec : {Codec::raw(), Codec::lossless()}) {
    Job job =
        Job::whole(Layout::of({codec, dtype, {64, 64}}), memory.get(), memory.get() + kPart, kPart);
    job.scratch = memory.get() + 2 * kPart;
    job.status = reinterpret_cast<Status*>(memory.get() + 3 * kPart);
    run_on_gpu(job, Direction::kEncode, on.stream);
    run_on_gpu(job, Direction::kDecode, on.stream);
  }
  synchronize(on);
}

}  // namespace

double expected_ratio(const Layout& layout) {
  const std::lock_guard lock(Estimates::get().mutex);
  return Estimates::get().ratio(layout.number, layout.is_exact());
}

// Overestimating the ratio is the costlier mistake, so the estimate drops at once and recovers
// halfway on each call.
void observe_ratio(const Layout& layout, u64 coded_bytes) {
  if (layout.knows_size() || layout.tensor_bytes < kLeastBytes) return;
  const double seen =
      static_cast<double>(layout.tensor_bytes) / static_cast<double>(coded_bytes + 1);
  const std::lock_guard lock(Estimates::get().mutex);
  double& expected = Estimates::get().ratio(layout.number, layout.is_exact());
  expected = std::min(seen, 2 / (1 / seen + 1 / expected));
}

double known_speed(Device source, Device target) {
  const std::lock_guard lock(Estimates::get().mutex);
  return Estimates::get().link(source, target).speed;
}

void observe_speed(Device source, Device target, double bytes_per_second) {
  const std::lock_guard lock(Estimates::get().mutex);
  double& speed = Estimates::get().link(source, target).speed;
  speed += (bytes_per_second - speed) / (speed > 0 ? 4 : 1);
}

bool wants_sample(const TransferKind& kind) {
  // A queued decoding from the host has neither a codec nor a depth to choose.
  if (kind.tensor_bytes < kLeastTimedBytes || (kind.is_queued && !kind.source.is_cuda()))
    return false;
  const std::lock_guard lock(Estimates::get().mutex);
  LinkState& link = Estimates::get().link(kind.source, kind.target);
  // In a queue to the host, a transfer's time counts from the end of the one before it.
  return (kind.is_queued && !kind.target.is_cuda()) || link.has_stalled ||
         link.stall.get(0) > kLeastStall || link.calls++ % kSamplePeriod == 0;
}

void observe_time(const TransferKind& kind, u64 carried_bytes, double busy, double service) {
  if (carried_bytes >= kLeastTimedBytes / 2)
    observe_speed(kind.source, kind.target, static_cast<double>(carried_bytes) / busy);
  const double coding = static_cast<double>(kind.tensor_bytes) / codec_speed(kind);
  const std::lock_guard lock(Estimates::get().mutex);
  LinkState& link = Estimates::get().link(kind.source, kind.target);
  const double lost = std::max(service - std::max(busy, coding), 0.0);
  // One outlier, such as the loading of a kernel, moves the average only a little.
  FadingDelay& idle = Estimates::get().idle(kind);
  const double before = idle.get(prior_idle_seconds(kind));
  idle = {before + (std::min(lost, 4 * before + 100e-6) - before) / 4, now()};
  // A model causes stall after stall. A lone one only has the next transfer timed.
  const bool has_stalled = lost > kLeastStall;
  const bool is_confirmed = std::exchange(link.has_stalled, has_stalled) && has_stalled;
  if (is_confirmed) link.stalled_at = now();
  link.stall = {
      std::max(is_confirmed ? std::min(lost, kLongestStall) : 0, 0.75 * link.stall.get(0)), now()};
}

// Half of a ring is full at any time, and a lossless slot holds only two thirds of its size. Powers
// of two let a plan serve again.
u64 depth_for(Device source, Device target, bool absorbs_stalls) {
  constexpr double kUnmeasuredSpeed = 32e9;
  constexpr double kLeastSeconds = 1.5e-3;
  const std::lock_guard lock(Estimates::get().mutex);
  const LinkState& link = Estimates::get().link(source, target);
  const double seconds = std::max(kLeastSeconds, absorbs_stalls ? 4 * link.stall.get(0) : 0);
  const double bytes = (link.speed > 0 ? link.speed : kUnmeasuredSpeed) * seconds;
  return std::bit_ceil(static_cast<u64>(std::clamp(bytes, 32e6, 1e12)));
}

bool meets_stalls(Device source, Device target) {
  const std::lock_guard lock(Estimates::get().mutex);
  return now() - Estimates::get().link(source, target).stalled_at < 10;
}

bool Prospect::favours_lossless() const {
  const double copying = tensor_bytes / link_bytes_per_second;
  const double coding = tensor_bytes / codec_bytes_per_second;
  const double raw = copying + raw_idle_seconds;
  // Either it gains with a wide margin, or it cannot lose much even if nothing shrinks.
  return std::max(copying / ratio, coding) + 1.25 * idle_seconds < raw ||
         std::max(copying, coding) + idle_seconds < 1.04 * raw;
}

Codec choose_codec(const Codec& codec, const TensorView& tensor, Device target, bool is_queued) {
  if (!codec.is_auto()) return codec;
  const u64 bytes = size_of(tensor.dtype, tensor.shape);
  const Number number = traits_of(tensor.dtype).number;
  bool is_lossless = false;
  std::array<char, 200> reason{"it is too small for coding to pay"};
  if (bytes >= kLeastBytes) {
    const TransferKind coded{tensor.device, target, is_queued, Coding::kExact, number, bytes};
    const TransferKind raw{tensor.device, target, is_queued, Coding::kRaw, number, bytes};
    load_both_codecs(tensor.device, tensor.dtype);
    const double speed = link_info(tensor.device, target).bytes_per_second;
    Estimates& estimates = Estimates::get();
    const std::lock_guard lock(estimates.mutex);
    double& ratio = estimates.ratio(number, true);
    const Prospect prospect{static_cast<double>(bytes),
                            ratio,
                            speed,
                            codec_speed(coded),
                            estimates.idle(coded).get(prior_idle_seconds(coded)),
                            estimates.idle(raw).get(0)};
    is_lossless = prospect.favours_lossless();
    // Raw tells nothing of the ratio, so a poor one is slowly forgotten.
    if (!is_lossless) ratio += std::max(prior_of(number).ratio - ratio, 0.0) / 256;
    if (is_debugging()) {
      std::snprintf(reason.data(), reason.size(),
                    "ratio %.2f, link %.1f GB/s, codec %.0f GB/s, link idle for %.0f us if "
                    "lossless and %.0f us if raw",
                    prospect.ratio, speed / 1e9, prospect.codec_bytes_per_second / 1e9,
                    prospect.idle_seconds * 1e6, prospect.raw_idle_seconds * 1e6);
    }
  }
  Codec chosen = is_lossless ? Codec::lossless() : Codec::raw();
  chosen.channel_axis = codec.channel_axis;
  if (is_debugging()) {
    std::fprintf(stderr, "widelane: auto takes %s for %s from %s to %s: %s\n",
                 chosen.spec().c_str(), describe(tensor.dtype, tensor.shape).c_str(),
                 name_of(tensor.device).c_str(), name_of(target).c_str(), reason.data());
  }
  return chosen;
}

}  // namespace widelane
