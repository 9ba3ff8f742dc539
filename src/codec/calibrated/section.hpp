// A section is the unit of work of `calibrated`: one group's values for a run of tokens. It is
// plain data, whose pointers are all to the device that works on it. Its matrices are float on the
// CPU, and float16 on a GPU.
#pragma once

#include <cstddef>

#include "codec/calibrated/tables.hpp"
#include "codec/job.hpp"
#include "core/dtype.hpp"
#include "format/kv_frame.hpp"

namespace widelane::calibrated {

/// A layer's keys or values, from a group's first head. Strides are in bytes.
struct Plane {
  std::byte* data;
  std::int64_t head;
  std::int64_t token;
  std::int64_t channel;
};

/// The RoPE pairs that one vector access moves, where the cache's layout allows it.
inline constexpr u32 kWideRun = 8;
/// A component's step is at least its spread divided by this, so a 16-bit integer covers 32
/// spreads.
inline constexpr float kFinestStep = 1024;
/// What an int8 feature is multiplied by.
inline constexpr float kFeatureUnit = 1.0F / 128;
/// The number of sums in the sketch by which an encoder measures the components that it drops.
inline constexpr u32 kSketch = kComponentBlock;
/// What is added to a component's level, so that one below the lowest table's is not negative.
inline constexpr u32 kLevelMargin = 16;

/// The sketch is a count sketch. Component k, from kSketch on, is added to sum k % kSketch with a
/// pseudo-random sign, which is minus if bit k % kWideRun of this is set. The squares of the sums
/// then estimate the components' total energy, without bias.
WL_INLINE u32 sketch_signs(u32 k) {
  u32 hash = k / kWideRun * 0x9E3779B1U;
  hash = (hash ^ hash >> 15) * 0x85EBCA6BU;
  return (hash ^ hash >> 13) * 0xC2B2AE35U >> 24;
}

/// What an encoder has measured of one token in one group.
struct alignas(16) TokenReport {
  /// The mean square of its coefficients, relative to the calibration's. Infinite if the token
  /// could not be coded.
  float energy;
  /// The energy of its dropped components, in squares of the group's step.
  float dropped;
  /// How many times more its error counts than a usual token's.
  float weight;
};

struct Section {
  // These come from the profile: see ProfileGroup.
  const Tables* tables;
  const std::int8_t* token_features;
  const float* emphasis;
  const std::int32_t* pairs;
  const float* frequencies;
  const float* mean;
  const float* scale;
  const float* spreads;
  const float* importance;  ///< Null if the profile has none.
  const void* fisher;
  /// [features + kSketch + rank, values + features]: see expand_basis().
  const void* basis;
  u32 layers;
  u32 heads;
  u32 head_size;
  u32 features;
  u32 components;

  // These are the same for the whole call. Arrays indexed by token start at the frame's first
  // token.
  const Plane* planes;  ///< [layers, 2]
  const u32* ids;
  const u32* positions;
  const u8* levels;  ///< [rank]
  /// For an encoder: how many times finer each token is coded because of its place in the frame, or
  /// 0 if it is always stored exactly.
  const float* priorities;
  u8* non_finite;  ///< An encoder flags the tokens that hold a NaN or an infinity.
  float step;
  u32 rank;
  u32 chunk_tokens;
  /// The level that the profile's tables give to a spread of a quarter step.
  std::int8_t level_shift;
  bool has_fineness;  ///< Whether the chunks give each token a step of its own.
  u32 run;            ///< kWideRun or 1.
  Number number;
  KvCoder coder;

  // These belong to this section alone.
  u32 first_token;
  u32 tokens;
  u32 first_chunk;
  /// [tokens, values]. It must also be large enough for all the coefficients as float16.
  void* rows;
  void* weighted;  ///< [tokens, values + features], for an encoder.
  /// [tokens, features + kSketch + rank]. For rANS, an encoder replaces each coefficient in place
  /// by an integer of the same width.
  void* factors;
  /// [2, tokens], for an encoder: the levels, and then the fineness of each token.
  std::int8_t* token_levels;
  std::byte* slots;      ///< [chunks, slot_bytes()], for an encoder on a GPU.
  TokenReport* reports;  ///< [tokens], for an encoder.

  [[nodiscard]] WL_INLINE u32 values() const { return layers * 2 * heads * head_size; }
  [[nodiscard]] WL_INLINE u32 width() const { return features + kSketch + rank; }
  [[nodiscard]] WL_INLINE u32 basis_columns() const { return values() + features; }
  [[nodiscard]] WL_INLINE u32 chunks() const { return ceil_div(tokens, chunk_tokens); }
  [[nodiscard]] WL_INLINE bool by_video() const { return coder == KvCoder::kVideo; }
  /// The buffer size for encoding one chunk. A coefficient takes at most 26 bits, and the CPU's
  /// coder writes whole vectors past the end.
  [[nodiscard]] WL_INLINE u32 slot_bytes() const {
    return pad16(chunk_tokens * (rank / 2 * 7 + 2)) + 320;
  }
  /// A token's step. Four more of fineness halve it.
  [[nodiscard]] WL_INLINE float step_with(int fineness) const {
    return step * bits_as<float>(static_cast<u32>(127 * 4 - fineness) << 21);
  }
  [[nodiscard]] WL_INLINE std::int8_t* token_fineness() const { return token_levels + tokens; }
  /// The factor by which a token's row and features are scaled during the matrix products.
  [[nodiscard]] WL_INLINE float emphasis_of(u32 token) const {
    return emphasis[ids[first_token + token]];
  }
  template <class T>
  [[nodiscard]] WL_INLINE T* coefficients(u32 token) const {
    return static_cast<T*>(factors) + u64{token} * width() + features + kSketch;
  }
  /// Where a token's features must be written for the next matrix product to read them.
  template <class T>
  [[nodiscard]] WL_INLINE T* features_for(Direction direction, u32 token) const {
    if (direction == Direction::kDecode) return static_cast<T*>(factors) + u64{token} * width();
    return static_cast<T*>(weighted) + u64{token} * basis_columns() + values();
  }
  /// How many values to write there. A decoder's features are followed by zeros for the sketch.
  [[nodiscard]] WL_INLINE u32 feature_slots(Direction direction) const {
    return direction == Direction::kDecode ? features + kSketch : features;
  }
};

/// The step of one component of a token.
WL_INLINE float step_at(float token_step, float spread) {
  return greater(token_step, spread * (1 / kFinestStep));
}

}  // namespace widelane::calibrated
