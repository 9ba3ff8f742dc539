#pragma once

#include "store/state.hpp"

namespace widelane::storage {

/// The tokens that a load is to restore, and the caller's memory for them.
struct Destination {
  TokenRange range;
  const PagedKv& kv;
  std::span<const TensorView> state;
};

/// Carries out Store::load(), whose arguments have been validated, and promotes the fetched chunks
/// to the nearer tiers.
Store::Loaded load_pieces(Store::State& store, const Store::Hit::State& hit,
                          const Destination& destination, Recompute* recompute);

}  // namespace widelane::storage
