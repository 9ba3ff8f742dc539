#include "link/choice.hpp"

#include <algorithm>
#include <array>
#include <atomic>

#include "core/gpu.hpp"
#include "widelane/link.hpp"

namespace widelane {
namespace {

// No link is slow enough for coding to pay below this, so small tensors never wait for a
// measurement.
constexpr u64 kLeastBytes = 256 << 10;

// By Number: a cautious ratio before any has been seen, then a pipeline's latency and the speed of
// one SM, rounded from bench_link on an H100.
struct Habits {
  double ratio, idle_seconds, bytes_per_second;
};
constexpr std::array<Habits, 5> kHabits{{{1.0, 1300e-6, 0.4e9},
                                         {1.15, 35e-6, 8e9},
                                         {1.45, 35e-6, 8e9},
                                         {1.15, 35e-6, 8e9},
                                         {1.1, 40e-6, 6e9}}};

const Habits& habits_of(Number number) { return kHabits[static_cast<u8>(number)]; }

// Bounded's ratios are kept apart, because they say nothing of what `auto` would gain.
std::atomic<double>& observed(Number number, Codec::Kind kind = Codec::Kind::kLossless) {
  static std::array<std::array<std::atomic<double>, kHabits.size()>, 2> ratios{};
  return ratios[kind == Codec::Kind::kBounded ? 1 : 0][static_cast<u8>(number)];
}

double expected_ratio(Number number, Codec::Kind kind = Codec::Kind::kLossless) {
  const double seen = observed(number, kind);
  return seen > 0 ? seen : habits_of(number).ratio;
}

}  // namespace

double expected_ratio(const Layout& layout) { return expected_ratio(layout.number, layout.kind); }

void observe_ratio(const Layout& layout, double ratio) {
  if (layout.tensor_bytes < kLeastBytes) return;
  // Too high a hope costs more than too low a one, so it falls at once and rises by halves.
  const double expected = expected_ratio(layout);
  observed(layout.number, layout.kind) = std::min(ratio, 2 / (1 / ratio + 1 / expected));
}

bool Prospect::favours_lossless() const {
  const double raw = tensor_bytes / link_bytes_per_second;
  const double coding = tensor_bytes / codec_bytes_per_second;
  // Either it gains with a wide margin, or it cannot lose much even if nothing shrinks.
  return std::max(raw / ratio, coding) + 1.25 * idle_seconds < raw ||
         std::max(raw, coding) + idle_seconds < 1.04 * raw;
}

Codec choose_codec(Codec codec, const TensorView& tensor, Device target) {
  if (codec.kind != Codec::Kind::kAuto) return codec;
  codec.kind = Codec::Kind::kRaw;
  const u64 bytes = size_of(tensor.dtype, tensor.shape);
  if (bytes < kLeastBytes) return codec;
  const Number number = traits_of(tensor.dtype).number;
  const Habits& habits = habits_of(number);
  const gpu::Scope scope(tensor.device);
  Prospect prospect{static_cast<double>(bytes), expected_ratio(number),
                    link_info(tensor.device, target).bytes_per_second,
                    habits.bytes_per_second * gpu::multiprocessors(),
                    habits.idle_seconds * (target.is_cuda() ? 2 : 1)};
  if (prospect.favours_lossless()) {
    codec.kind = Codec::Kind::kLossless;
  } else if (prospect.ratio < habits.ratio) {
    // Raw teaches nothing, so a poor ratio is slowly forgotten.
    observed(number) = prospect.ratio + (habits.ratio - prospect.ratio) / 256;
  }
  return codec;
}

}  // namespace widelane
