// The element-wise steps of `calibrated`, for both the CPU and the GPU. `Float` is the KV cache's
// type, and `Work` is the type of the section's matrices.
#pragma once

#include <cmath>

#include "codec/calibrated/section.hpp"
#include "codec/fixed/arithmetic.hpp"

namespace widelane::calibrated {

template <class T, u32 kCount>
struct alignas(lesser<std::size_t>(sizeof(T) * kCount, sizeof(Quad))) AlignedArray {
  T at[kCount];
};

// Above these limits a sum in the matrix products could overflow float16. The profile is scaled so
// that a group's largest spread is 16.
inline constexpr float kMostValue = 16384;
inline constexpr float kMostCoefficient = 2048;
/// A token with this many times the expected energy is an outlier for the profile, and is stored
/// exactly.
inline constexpr float kMostEnergy = 64;

/// Converts kRun RoPE pairs of channels of one token, in every head of a plane, between the cache
/// and the section's `rows`.
template <class Float, class Work, u32 kRun>
class PairRun {
 public:
  WL_INLINE PairRun(const Section& section, u32 token, u32 plane, u32 pair)
      : section_(section), plane_(section.planes[plane]), emphasis_(section.emphasis_of(token)) {
    const u32 half = section.head_size / 2;
    const u32 layer = plane / 2;
    column_ = plane * section.heads * section.head_size;
    row_ = static_cast<typename Work::Bits*>(section.rows) + u64{token} * section.values();
    plane_.data += (section.first_token + token) * plane_.token;
    channels_[0] = section.pairs[2 * layer * half + pair];
    channels_[1] = section.pairs[(2 * layer + 1) * half + pair];
    const auto position = static_cast<float>(section.positions[section.first_token + token]);
    WL_UNROLL
    for (u32 i = 0; i < kRun; ++i) {
      sin_[i] = 0;
      cos_[i] = 1;
      if (plane % 2 != 0) continue;
      sincosf(position * section.frequencies[layer * half + pair + i], &sin_[i], &cos_[i]);
    }
  }

  /// Undoes RoPE and standardises the values. One that is out of range becomes NaN, which later
  /// makes its token exact.
  WL_INLINE void to_rows() const {
    for (u32 head = 0; head < section_.heads; ++head) {
      const Cached cached[2] = {load<Cached>(place(head, 0)), load<Cached>(place(head, 1))};
      WL_UNROLL
      for (u32 side = 0; side < 2; ++side) {
        const u32 at = column(head, side);
        const auto mean = load<Floats>(section_.mean + at);
        const auto scale = load<Floats>(section_.scale + at);
        Worked out;
        WL_UNROLL
        for (u32 i = 0; i < kRun; ++i) {
          const float other =
              Float::widen(cached[1 - side].at[i]) * (side == 0 ? sin_[i] : -sin_[i]);
          const float value = (Float::widen(cached[side].at[i]) * cos_[i] + other - mean.at[i]) /
                              scale.at[i] * emphasis_;
          out.at[i] = Work::narrow(fabsf(value) <= kMostValue ? value : NAN);
        }
        store(row_ + at, out);
      }
    }
  }

  /// The inverse of to_rows(). NaN stays NaN, and all other values saturate to the cache's type.
  WL_INLINE void to_cache() const {
    const float back = 1 / emphasis_;
    for (u32 head = 0; head < section_.heads; ++head) {
      Floats plain[2];
      WL_UNROLL
      for (u32 side = 0; side < 2; ++side) {
        const u32 at = column(head, side);
        const auto worked = load<Worked>(row_ + at);
        const auto mean = load<Floats>(section_.mean + at);
        const auto scale = load<Floats>(section_.scale + at);
        WL_UNROLL
        for (u32 i = 0; i < kRun; ++i) {
          plain[side].at[i] = Work::widen(worked.at[i]) * back * scale.at[i] + mean.at[i];
        }
      }
      WL_UNROLL
      for (u32 side = 0; side < 2; ++side) {
        Cached out;
        WL_UNROLL
        for (u32 i = 0; i < kRun; ++i) {
          const float value = plain[side].at[i] * cos_[i] -
                              plain[1 - side].at[i] * (side == 0 ? sin_[i] : -sin_[i]);
          out.at[i] = value == value ? fixed::saturate<Float>(value)
                                     : kNan;  // NOLINT(misc-redundant-expression)
        }
        store(place(head, side), out);
      }
    }
  }

 private:
  using Cached = AlignedArray<typename Float::Bits, kRun>;
  using Worked = AlignedArray<typename Work::Bits, kRun>;
  using Floats = AlignedArray<float, kRun>;
  static constexpr auto kNan = static_cast<typename Float::Bits>(~0U);

  [[nodiscard]] WL_INLINE std::byte* place(u32 head, u32 side) const {
    return plane_.data + head * plane_.head + channels_[side] * plane_.channel;
  }
  [[nodiscard]] WL_INLINE u32 column(u32 head, u32 side) const {
    return column_ + head * section_.head_size + channels_[side];
  }

  const Section& section_;
  Plane plane_;
  float emphasis_;
  typename Work::Bits* row_;
  u32 column_;
  u32 channels_[2];
  float sin_[kRun];
  float cos_[kRun];
};

/// The address in the cache of one column of a token's row.
WL_INLINE std::byte* place_of(const Section& section, u32 token, u32 column) {
  const u32 head = column / section.head_size;
  const Plane& plane = section.planes[head / section.heads];
  return plane.data + token * plane.token + head % section.heads * plane.head +
         column % section.head_size * plane.channel;
}

/// A coefficient's square divided by its expected square, or infinity if it is too large to be
/// coded.
WL_INLINE float energy_of(float coefficient, float spread, float step) {
  const float ratio = coefficient / greater(spread, 0.5F * step);
  const float limit = lesser(kMostCoefficient, 32000 * step);
  return fabsf(coefficient) <= limit ? ratio * ratio : INFINITY;
}

/// A dead-zone quantiser. Rounding towards zero slightly more often saves more in bits than it adds
/// in error.
WL_INLINE int quantise(float coefficient, float step) {
  const auto magnitude = static_cast<int>(fabsf(coefficient) / step + 0.42F);
  return coefficient < 0 ? -magnitude : magnitude;
}

/// Whether a token can be coded, given the sum of its coefficients' energies. If not, it is stored
/// exactly, and its coefficients are coded as 0.
WL_INLINE bool fits(const Section& section, u32 token, float energy) {
  const float emphasis = section.emphasis_of(token);
  // The comparison is strict, because a profile's emphasis can make the limit infinite too.
  return section.sinks[section.first_token + token] == 0 &&
         energy < kMostEnergy * emphasis * emphasis * static_cast<float>(section.rank);
}

/// Records the token's level, which selects its rANS tables, or flags the token to be stored
/// exactly.
WL_INLINE void record_token_level(const Section& section, u32 token, float energy) {
  constexpr float kLeastLevel = -64;
  float level = kLeastLevel;
  if (fits(section, token, energy)) {
    level = greater(level, rintf(2 * log2f(energy / static_cast<float>(section.rank))));
  } else {
    section.unfit[section.first_token + token] = 1;
  }
  section.token_levels[token] = static_cast<std::int8_t>(level);
}

}  // namespace widelane::calibrated
