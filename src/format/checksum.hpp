// The checksum of docs/format.md: a multilinear hash, in which each 32-bit word is multiplied by a
// key that depends on its position. The terms can be added in any order, so a warp computes the sum
// while it copies.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/portable.hpp"
#include "widelane/checksum.hpp"

namespace widelane {

/// The keys by which the four words of the quad at index `place` are multiplied.
WL_INLINE constexpr Quad checksum_keys(std::uint32_t place) {
  std::uint32_t key = (place + 1) * 0x9E3779B1U;
  key = (key ^ (key >> 15)) * 0x85EBCA6BU;
  key = (key ^ (key >> 13)) | 1U;
  return {key, key * 0xC2B2AE35U, key * 0x27D4EB2FU, key * 0x165667B1U};
}

WL_INLINE std::uint64_t checksum_term(const Quad& quad, std::uint32_t place) {
  const Quad keys = checksum_keys(place);
  return u64{quad.x} * keys.x + u64{quad.y} * keys.y + u64{quad.z} * keys.z + u64{quad.w} * keys.w;
}

WL_INLINE std::uint64_t scramble(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL;
  return x ^ (x >> 31);
}

/// Turns a sum of terms into the checksum. It mixes in the length, the chunk's index (`position`)
/// and the header's checksum (`seed`), so that a chunk fails if it is moved or put in another
/// frame.
WL_INLINE std::uint64_t seal_checksum(std::uint64_t sum, std::uint64_t length, std::uint64_t seed,
                                      std::uint64_t position) {
  return sum + scramble(scramble(seed + position + 0x9E3779B97F4A7C15ULL) + length);
}

}  // namespace widelane
