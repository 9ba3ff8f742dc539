// Reading and writing a tensor of any alignment and length in units of 8 or 16 bytes.
#pragma once

#include <cstddef>

#include "core/portable.hpp"

namespace widelane::collectives {

template <class Unit>
WL_DEVICE Unit load_bytes(const void* from) {
  Unit unit;
  memcpy(&unit, from, sizeof unit);
  return unit;
}

template <class Unit>
WL_DEVICE bool is_whole(const std::byte* tensor, u64 at, u64 bytes) {
  return at + sizeof(Unit) <= bytes && reinterpret_cast<std::uintptr_t>(tensor) % sizeof(Unit) == 0;
}

/// Reads from byte `at` of a tensor with any alignment. What lies past its end reads as zero.
template <class Unit>
WL_DEVICE Unit read_unit(const std::byte* tensor, u64 at, u64 bytes) {
  if (is_whole<Unit>(tensor, at, bytes)) return load<Unit>(tensor + at);
  std::byte parts[sizeof(Unit)];
  WL_UNROLL
  for (u32 i = 0; i < sizeof(Unit); ++i) parts[i] = at + i < bytes ? tensor[at + i] : std::byte{};
  return load_bytes<Unit>(parts);
}

template <class Unit>
WL_DEVICE void write_unit(std::byte* tensor, u64 at, u64 bytes, const Unit& unit) {
  if (is_whole<Unit>(tensor, at, bytes)) return store(tensor + at, unit);
  std::byte parts[sizeof(Unit)];
  memcpy(parts, &unit, sizeof unit);
  WL_UNROLL
  for (u32 i = 0; i < sizeof(Unit); ++i) {
    if (at + i < bytes) tensor[at + i] = parts[i];
  }
}

}  // namespace widelane::collectives
