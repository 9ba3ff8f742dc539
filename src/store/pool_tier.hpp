#pragma once

#include "store/tier.hpp"
#include "widelane/pool.hpp"

namespace widelane::storage {

std::unique_ptr<Tier> pool_tier(std::unique_ptr<PoolBackend> backend);

}  // namespace widelane::storage
