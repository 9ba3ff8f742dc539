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
  const void* fisher;
  const void* basis;
  u32 layers;
  u32 heads;
  u32 head_size;
  u32 features;

  // These are the same for the whole call. Arrays indexed by token start at the frame's first
  // token.
  const Plane* planes;  ///< [layers, 2]
  const u32* ids;
  const u32* positions;
  const u8* levels;  ///< [rank]
  const u8* sinks;   ///< Flags the tokens that are always stored exactly.
  u8* unfit;         ///< The encoder flags every token here that must be stored exactly.
  float step;
  u32 rank;
  u32 run;  ///< kWideRun or 1.
  Number number;
  KvCoder coder;

  // These belong to this section alone.
  u32 first_token;
  u32 tokens;
  u32 first_chunk;
  /// [tokens, values]. It must also be large enough for all the coefficients as float16.
  void* rows;
  void* weighted;  ///< [tokens, values + features], for an encoder.
  /// [tokens, features + rank]. For rANS, an encoder replaces each coefficient in place by an
  /// integer of the same width.
  void* factors;
  std::int8_t* token_levels;  ///< [tokens], for an encoder.

  [[nodiscard]] WL_INLINE u32 values() const { return layers * 2 * heads * head_size; }
  [[nodiscard]] WL_INLINE u32 width() const { return features + rank; }
  [[nodiscard]] WL_INLINE u32 basis_columns() const { return values() + features; }
  [[nodiscard]] WL_INLINE u32 chunks() const {
    return ceil_div(tokens, tokens_in_chunk(rank, coder));
  }
  [[nodiscard]] WL_INLINE bool by_video() const { return coder == KvCoder::kVideo; }
  /// The buffer size for encoding one chunk. A coefficient takes at most 26 bits, and the CPU's
  /// coder writes whole vectors past the end.
  [[nodiscard]] WL_INLINE u32 slot_bytes() const {
    return pad16(tokens_in_chunk(rank) * (rank / 2 * 7 + 1)) + 320;
  }
  [[nodiscard]] WL_INLINE float step_at(float spread) const {
    return greater(step, spread * (1 / kFinestStep));
  }
  [[nodiscard]] WL_INLINE float step_of(u32 component) const { return step_at(spreads[component]); }
  /// The factor by which a token's row and features are scaled during the matrix products.
  [[nodiscard]] WL_INLINE float emphasis_of(u32 token) const {
    return emphasis[ids[first_token + token]];
  }
  template <class T>
  [[nodiscard]] WL_INLINE T* coefficients(u32 token) const {
    return static_cast<T*>(factors) + u64{token} * width() + features;
  }
  /// Where a token's features must be written for the next matrix product to read them.
  template <class T>
  [[nodiscard]] WL_INLINE T* features_for(Direction direction, u32 token) const {
    if (direction == Direction::kDecode) return coefficients<T>(token) - features;
    return static_cast<T*>(weighted) + u64{token} * basis_columns() + values();
  }
};

}  // namespace widelane::calibrated
