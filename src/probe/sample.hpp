#pragma once

#include <cstddef>
#include <vector>

#include "widelane/tensor.hpp"

namespace widelane::probing {

inline constexpr std::int64_t kSampleHeads = 32;
inline constexpr std::int64_t kSampleTokens = 512;
inline constexpr std::int64_t kSampleChannels = 128;

/// Normal bfloat16 values with a mean and a spread for each channel, in the shape of a KV cache.
std::vector<std::byte> synthetic_kv();

}  // namespace widelane::probing
