#pragma once

#include "store/folder.hpp"
#include "store/tier.hpp"

namespace widelane::storage {

/// A capacity that is given becomes that of every process which shares the folder.
std::unique_ptr<Tier> disk_tier(std::unique_ptr<Folder> folder, std::optional<u64> capacity,
                                double timeout);

}  // namespace widelane::storage
