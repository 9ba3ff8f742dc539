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
/// A token with this many times the expected energy is an outlier for the profile.
inline constexpr float kMostEnergy = 64;

/// Converts kRun RoPE pairs of channels of one token, in every head of a plane, between the cache
/// and the section's `rows`.
template <class Float, class Work, u32 kRun>
class PairRun {
 public:
  WL_INLINE PairRun(const Section& section, u32 token, u32 plane, u32 pair)
      : section_(section),
        plane_(section.planes[plane]),
        emphasis_(section.emphasis_of(token)),
        token_(section.first_token + token) {
    const u32 half = section.head_size / 2;
    const u32 layer = plane / 2;
    column_ = plane * section.heads * section.head_size;
    row_ = static_cast<typename Work::Bits*>(section.rows) + u64{token} * section.values();
    plane_.data += token_ * plane_.token;
    channels_[0] = section.pairs[2 * layer * half + pair];
    channels_[1] = section.pairs[(2 * layer + 1) * half + pair];
    const auto position = static_cast<float>(section.positions[token_]);
    WL_UNROLL
    for (u32 i = 0; i < kRun; ++i) {
      sin_[i] = 0;
      cos_[i] = 1;
      if (plane % 2 != 0) continue;
      sincosf(position * section.frequencies[layer * half + pair + i], &sin_[i], &cos_[i]);
    }
  }

  /// Undoes RoPE and standardises the values. One that is out of range becomes NaN, which later
  /// makes its token an outlier.
  WL_INLINE void to_rows() const {
    bool is_finite = true;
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
          is_finite &= fabsf(value) < INFINITY;
          out.at[i] = Work::narrow(fabsf(value) <= kMostValue ? value : NAN);
        }
        store(row_ + at, out);
      }
    }
    if (!is_finite) section_.non_finite[token_] = 1;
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
  u32 token_;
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

/// The limits on how many times finer than the group's step a token's importance makes its own, and
/// on that times its priority.
inline constexpr float kLeastImportance = 0.5F;
inline constexpr float kMostImportance = 16;
inline constexpr float kMostFineness = 32;
/// Video has one step for all tokens, so one of this importance is an outlier there.
inline constexpr float kMostVideoImportance = 3;

/// A coefficient's square divided by its expected square, or infinity if it is too large to be
/// coded.
WL_INLINE float energy_of(float coefficient, float spread, float step) {
  const float ratio = coefficient / greater(spread, 0.125F * step);
  const float limit = lesser(kMostCoefficient, 32000 * step_at(step / (2 * kMostFineness), spread));
  return fabsf(coefficient) <= limit ? ratio * ratio : INFINITY;
}

/// A dead-zone quantiser. Rounding towards zero slightly more often saves more in bits than it adds
/// in error. A wider zone would shrink the values, and that bias adds up over the tokens.
WL_INLINE int quantise(float coefficient, float step) {
  const auto magnitude = static_cast<int>(fabsf(coefficient) / step + 0.46F);
  return coefficient < 0 ? -magnitude : magnitude;
}

/// Sums over a token's row. Like the row, they are scaled by the token's emphasis.
struct TokenSums {
  float energy = 0;      ///< Of energy_of() each coefficient.
  float importance = 0;  ///< Of the features and the coefficients, each times its weight.
  float dropped = 0;     ///< Of the squares of the sketch, once the kept components are taken out.
};

/// The squared distance, in steps, from a coefficient to the nearest value that can be coded.
WL_INLINE float rounding_error(float coefficient, float step) {
  const float steps = coefficient / step;
  return (steps - rintf(steps)) * (steps - rintf(steps));
}

/// Chooses how one token is coded.
class TokenPlan {
 public:
  /// error_at(step) is the sum of rounding_error() over the token's first kComponentBlock
  /// coefficients.
  template <class ErrorAt>
  WL_INLINE TokenPlan(const Section& section, u32 token, const TokenSums& sums, ErrorAt error_at) {
    const float emphasis = section.emphasis_of(token);
    float finer = section.priorities[section.first_token + token];
    energy_ = sums.energy / static_cast<float>(section.rank);
    // The comparison is strict, because a profile's emphasis can make the limit infinite too.
    is_coded = finer > 0 && energy_ < kMostEnergy * emphasis * emphasis;
    float importance = 1;
    if (section.importance != nullptr) {
      importance = exp2f(section.importance[0] + sums.importance / emphasis);
      importance = fminf(fmaxf(importance, kLeastImportance), kMostImportance);
    }
    if (section.by_video()) {
      is_coded &= importance < kMostVideoImportance;
    } else if (is_coded) {
      finer *= importance;
      // This is the inverse of Section::step_with(), rounded to the nearest.
      const u32 bits = bits_as<u32>(1 / lesser(finer, kMostFineness));
      fineness_ = 127 * 4 - static_cast<int>((bits + (1U << 20)) >> 21);
      // A cache that has been coded before must keep its old steps, or each turn of a chat would
      // round it anew. Its coefficients lie on the old grid, and any others are 1/12 off.
      constexpr float kOnTheGrid = 0.02F * kComponentBlock;
      for (int i = 0; i < 5; ++i) {
        const int near = fineness_ + (i % 2 == 0 ? -i / 2 : i / 2 + 1);  // 0, 1, -1, 2, -2
        if (error_at(section.step_with(near)) >= kOnTheGrid) continue;
        fineness_ = near;
        break;
      }
    }
    step = section.step_with(fineness_);
    const float unit = emphasis * section.step;
    report_ = {is_coded ? energy_ / (emphasis * emphasis) : INFINITY, sums.dropped / (unit * unit),
               (unit / step) * (unit / step)};
  }

  /// Writes the token's report, its fineness, and its level, which selects its rANS tables.
  WL_INLINE void record(const Section& section, u32 token) const {
    constexpr float kLeastLevel = -64;
    constexpr float kMostLevel = 64;
    float level = kLeastLevel;
    if (is_coded) {
      const float finer = section.step / step;
      level = fminf(fmaxf(rintf(2 * log2f(energy_ * finer * finer)), kLeastLevel), kMostLevel);
    }
    section.token_levels[token] =
        static_cast<std::int8_t>(static_cast<int>(level) + section.level_shift);
    section.token_fineness()[token] = static_cast<std::int8_t>(fineness_);
    section.reports[token] = report_;
  }

  /// If not, the token is an outlier, and its coefficients are coded as 0.
  bool is_coded;
  float step;

 private:
  float energy_;
  int fineness_ = 0;
  TokenReport report_;
};

}  // namespace widelane::calibrated
