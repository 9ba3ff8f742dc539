// The unit of work: one group's values for a run of tokens. Plain data, whose pointers are all on
// the device that works on it. Its matrices are float on the CPU, and float16 on a GPU.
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

/// Pairs of channels that are read and written at once, where the layout allows.
inline constexpr u32 kWideRun = 8;
/// No component's step is finer than its spread over this, so 16 bits hold 32 spreads.
inline constexpr float kFinestStep = 1024;
/// What an int8 feature is multiplied by.
inline constexpr float kFeatureUnit = 1.0F / 128;

struct Section {
  // The profile's. See ProfileGroup.
  const Tables* tables;
  const std::int8_t* token_features;
  const float* emphasis;
  const std::int32_t* pairs;
  const float* frequencies;
  const float* mean;
  const float* scale;
  const float* spreads;
  const void* fisher;
  const void* basis;
  u32 layers;
  u32 heads;
  u32 head_size;
  u32 features;

  // The call's. Arrays by token start at the frame's first token.
  const Plane* planes;  ///< [layers, 2]
  const u32* ids;
  const u32* positions;
  const u8* levels;  ///< [rank]
  const u8* sinks;   ///< Tokens that are kept exact whatever they hold.
  u8* unfit;         ///< Set for the tokens that turn out to need the same.
  float step;
  u32 rank;
  u32 run;  ///< kWideRun or 1.
  Number number;
  KvCoder coder;

  // Its own.
  u32 first_token;
  u32 tokens;
  u32 first_chunk;
  void* rows;      ///< [tokens, values], with room for as many float16 as there are coefficients.
  void* weighted;  ///< [tokens, values + features], for an encoder.
  /// [tokens, features + rank]. For rANS, an encoder makes each coefficient an integer as wide.
  void* factors;
  std::int8_t* token_levels;  ///< [tokens], for an encoder.

  [[nodiscard]] WL_INLINE u32 values() const { return layers * 2 * heads * head_size; }
  [[nodiscard]] WL_INLINE u32 width() const { return features + rank; }
  [[nodiscard]] WL_INLINE u32 basis_columns() const { return values() + features; }
  [[nodiscard]] WL_INLINE u32 chunks() const {
    return ceil_div(tokens, tokens_in_chunk(rank, coder));
  }
  [[nodiscard]] WL_INLINE bool by_video() const { return coder == KvCoder::kVideo; }
  /// A coefficient takes at most 26 bits, and the CPU's coder writes whole vectors.
  [[nodiscard]] WL_INLINE u32 slot_bytes() const {
    return pad16(tokens_in_chunk(rank) * (rank / 2 * 7 + 1)) + 320;
  }
  [[nodiscard]] WL_INLINE float step_at(float spread) const {
    return greater(step, spread * (1 / kFinestStep));
  }
  [[nodiscard]] WL_INLINE float step_of(u32 component) const { return step_at(spreads[component]); }
  /// What a token's row and features are multiplied by, all through the products.
  [[nodiscard]] WL_INLINE float emphasis_of(u32 token) const {
    return emphasis[ids[first_token + token]];
  }
  template <class T>
  [[nodiscard]] WL_INLINE T* coefficients(u32 token) const {
    return static_cast<T*>(factors) + u64{token} * width() + features;
  }
  /// Where the product that comes next reads a token's features.
  template <class T>
  [[nodiscard]] WL_INLINE T* features_for(Direction direction, u32 token) const {
    if (direction == Direction::kDecode) return coefficients<T>(token) - features;
    return static_cast<T*>(weighted) + u64{token} * basis_columns() + values();
  }
};

}  // namespace widelane::calibrated
