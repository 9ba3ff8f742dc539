// For a process that decides what to load, while others hold the memory tiers and do the loading.
#pragma once

#include "store/state.hpp"

namespace widelane::storage {

/// What a store has seen since it was last asked, which starts the record. Empty if nothing.
std::string take_news(Store::State& store);
/// `store` has the same tiers, opened by open_mirrored_tier().
void learn(Store::State& store, std::string_view news);

/// In place of a memory tier, one that knows names and holds nothing.
std::unique_ptr<Tier> open_mirrored_tier(std::string_view spec, double timeout);

}  // namespace widelane::storage
