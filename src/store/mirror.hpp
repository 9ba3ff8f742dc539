// Mirrors let one process decide what to load while others hold the memory tiers and do the
// loading.
#pragma once

#include "store/tier.hpp"

namespace widelane::storage {

/// Like open_tier(), but a memory tier becomes a mirror, which tracks names and holds no data.
std::unique_ptr<Tier> open_mirrored_tier(std::string_view spec, double timeout);

}  // namespace widelane::storage
