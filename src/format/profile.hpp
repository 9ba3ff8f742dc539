// The contents of a profile file, after validation. docs/kv-formats.md describes the file.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/portable.hpp"
#include "widelane/frame.hpp"

namespace widelane {

/// The newest version.
inline constexpr u32 kProfileVersion = 2;
/// Ranks and feature counts are multiples of this.
inline constexpr u32 kComponentBlock = 32;
inline constexpr u32 kMaxGroupValues = 1 << 15;
inline constexpr u32 kMaxGroups = 1 << 12;
inline constexpr u32 kProfileTables = 16;
inline constexpr u32 kProfileSymbols = 64;
inline constexpr u32 kProfilePrecision = 10;
/// A token's importance is estimated from at most this many of its strongest coefficients.
inline constexpr u32 kImportanceRank = 256;

/// A range of heads in a set of layers, which are coded together. A token's values are ordered by
/// layer, then keys before values, then head, then channel. The spans point into the file.
struct ProfileGroup {
  std::span<const std::int32_t> layers;
  u32 first_head = 0;
  u32 heads = 0;
  u32 head_size = 0;
  /// [layers, 2, head size / 2]: the pairs of channels that RoPE rotates together.
  std::span<const std::int32_t> pairs;
  std::span<const float> frequencies;  ///< [layers, head size / 2]
  std::span<const float> mean;
  std::span<const float> scale;
  std::span<const u16> fisher;  ///< float16 [values / head size, head size, head size]
  std::span<const float> spreads;
  /// Version 1 has the basis whole: float16 [features + components, values + features].
  std::span<const u16> basis;
  /// Version 2 has it in these three parts, the largest of which is compressed.
  std::span<const u16> prediction;   ///< float16 [features, values]
  std::optional<Frame> directions;   ///< int16 [components, values], in units of `unit`
  std::span<const u16> corrections;  ///< float16 [components, features]
  float unit = 0;
  /// A linear model of the base-2 logarithm of a token's importance: a constant, a weight for each
  /// feature, and one for each of the first kImportanceRank components. Empty in version 1.
  std::span<const float> importance;
  float gain = 1;  ///< What a frame's step is multiplied by in this group.

  [[nodiscard]] u32 values() const { return static_cast<u32>(mean.size()); }
  [[nodiscard]] u32 components() const { return static_cast<u32>(spreads.size()); }
};

struct ProfileContents {
  u32 version = kProfileVersion;
  u64 fingerprint = 0;
  std::string_view notes;
  u32 vocabulary = 0;
  u32 features = 0;
  std::span<const std::int8_t> token_features;  ///< [vocabulary, features]
  /// [vocabulary]: the factor by which each token's quantisation steps are finer.
  std::span<const float> emphasis;
  std::span<const std::int32_t> slots;  ///< [tables, symbols]
  /// The rate curve: quantisation steps in falling order, and the bits a value that each took on
  /// held-out text.
  std::span<const float> steps;
  std::span<const float> rates;
  std::vector<ProfileGroup> groups;
};

/// `file` is aligned to 8 bytes. Throws FormatError unless every index and size in it can be used.
ProfileContents read_profile(std::span<const std::byte> file);
/// Throws as read_profile() would if these are not a profile's first bytes, 64 or more of them.
void screen_profile(std::span<const std::byte> start);

/// A fingerprint as messages show it.
std::string in_hex(u64 fingerprint);

}  // namespace widelane
