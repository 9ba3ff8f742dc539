// The checksum that docs/format.md defines, for programs that write Widelane's files themselves.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "widelane/error.hpp"

namespace widelane {

/// Computes the checksum of host bytes at any alignment. A profile ends with that of all its other
/// bytes, at the default `seed` and `position`. It detects damage, and is not cryptographic.
WIDELANE_API std::uint64_t checksum(std::span<const std::byte> bytes, std::uint64_t seed = 0,
                                    std::uint64_t position = 0);

}  // namespace widelane
