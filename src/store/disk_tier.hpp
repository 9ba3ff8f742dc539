#pragma once

#include "store/folder.hpp"
#include "store/tier.hpp"

namespace widelane::storage {

/// Opens the tier in `folder`. A `capacity` is recorded in the journal, and so applies to every
/// process that shares the folder.
std::unique_ptr<Tier> disk_tier(std::unique_ptr<Folder> folder, std::optional<u64> capacity,
                                double timeout);

}  // namespace widelane::storage
