// Converts images to video pictures and back. Unless the dtype has 8 bits, each channel's range is
// scaled to the range of the samples. Three channels are treated as RGB, and converted to
// full-range BT.601 YCbCr. Its axes are closer to orthogonal than those of BT.709, so it wastes
// fewer bits.
#pragma once

#include "codec/video/planes.hpp"

namespace widelane::video {

/// The table of a clip of images: each channel's value is low + step * sample.
struct alignas(16) Ranges {
  float lows[3];
  float steps[3];
  float zeros[2];

  static Ranges of_bytes(DType dtype) {
    const float low = Numbers{nullptr, dtype}.lowest();
    return {{low, low, low}, {1, 1, 1}, {}};
  }
};

/// Maps a float to an unsigned integer with the same order, so that atomicMax works on it. No
/// finite float maps to zero.
WL_INLINE u32 rank_of(float value) {
  const u32 bits = bits_as<u32>(value);
  return (bits & fixed::kSignBit) != 0 ? ~bits : bits | fixed::kSignBit;
}
WL_INLINE float value_of_rank(u32 rank) {
  return bits_as<float>((rank & fixed::kSignBit) != 0 ? rank ^ fixed::kSignBit : ~rank);
}

/// For each channel, rank_of() its highest finite value, and of its lowest value negated.
struct Extremes {
  u32 highs[3];
  u32 negated_lows[3];

  [[nodiscard]] Ranges ranges(const PictureFormat& format) const {
    Ranges found{};
    for (u32 channel = 0; channel < 3; ++channel) {
      if (highs[channel] == 0) continue;
      found.lows[channel] = -value_of_rank(negated_lows[channel]);
      const double span = double{value_of_rank(highs[channel])} - found.lows[channel];
      found.steps[channel] = static_cast<float>(span / format.highest());
    }
    return found;
  }
};

/// Runs for every row of a clip, and updates the channels' extremes. A row with a value that is not
/// finite is marked as exact.
struct MeasureImages {
  Clip clip;
  Numbers tensor;
  Extremes* extremes;
  u32* marks;

  WL_INLINE void operator()(u32 number) const {
    const ClipRow row = clip.row(number);
    u32 high = 0;
    u32 negated_low = 0;
    bool is_exact = false;
    for (u32 i = 0; i < row.count; ++i) {
      const float value = tensor.get(row.first + i * row.stride);
      is_exact = is_exact || !is_finite(value);
      if (!is_finite(value)) continue;
      high = greater(high, rank_of(value));
      negated_low = greater(negated_low, rank_of(-value));
    }
    const Region& region = clip.region;
    const u32 channel = number / region.rows_in_line() / region.height % region.channels;
    atomic_max(extremes->highs[channel], high);
    atomic_max(extremes->negated_lows[channel], negated_low);
    if (is_exact) mark(marks, number);
  }

 private:
  WL_INLINE static void atomic_max(u32& most, u32 value) {
    if (value <= most) return;
#ifdef __CUDA_ARCH__
    atomicMax(&most, value);
#else
    most = value;
#endif
  }
};

struct ImageWork {
  Region region;
  Numbers tensor;
  Ranges ranges;
  u32 image;
  Planes planes;
};

/// Runs for every pixel of the picture, and draws it. Pixels beyond the image repeat its edge.
struct PaintImage {
  ImageWork work;

  WL_INLINE void operator()(u32 i) const {
    const auto& [region, tensor, ranges, image, planes] = work;
    const u32 y = i / planes.format.width;
    const u32 x = i % planes.format.width;
    const auto middle = static_cast<float>(planes.format.middle());
    float samples[3] = {middle, middle, middle};
    for (u32 channel = 0; channel < region.channels; ++channel) {
      const float value = tensor.get(region.index_of(image, channel, lesser(y, region.height - 1),
                                                     lesser(x, region.width - 1)));
      if (!is_finite(value) || ranges.steps[channel] == 0) continue;
      // Both terms are halved so that their difference cannot overflow.
      samples[channel] = (value / 2 - ranges.lows[channel] / 2) / ranges.steps[channel] * 2;
    }
    if (region.channels == 3) {
      const auto [red, green, blue] = samples;
      samples[0] = 0.299F * red + 0.587F * green + 0.114F * blue;
      samples[1] = middle + (blue - samples[0]) * (1 / 1.772F);
      samples[2] = middle + (red - samples[0]) * (1 / 1.402F);
    }
    for (u32 plane = 0; plane < 3; ++plane) {
      planes.put(plane, y, x, planes.nearest_sample(samples[plane]));
    }
  }
};

/// Runs for every pixel of the image, and restores it from the decoded picture.
struct ReadImage {
  ImageWork work;

  WL_INLINE void operator()(u32 i) const {
    const auto& [region, tensor, ranges, image, planes] = work;
    const u32 y = i / region.width;
    const u32 x = i % region.width;
    int samples[3] = {planes.get(0, y, x), planes.get(1, y, x), planes.get(2, y, x)};
    if (region.channels == 3) {
      const int luma = samples[0] * 65536 + 32768;
      const int blue = samples[1] - planes.format.middle();
      const int red = samples[2] - planes.format.middle();
      samples[0] = (luma + 91881 * red) >> 16;
      samples[1] = (luma - 22553 * blue - 46802 * red) >> 16;
      samples[2] = (luma + 116130 * blue) >> 16;
    }
    for (u32 channel = 0; channel < region.channels; ++channel) {
      const int sample = lesser(greater(samples[channel], 0), planes.format.highest());
      tensor.put(region.index_of(image, channel, y, x),
                 value_at(ranges.lows[channel], ranges.steps[channel], sample));
    }
  }
};

}  // namespace widelane::video
