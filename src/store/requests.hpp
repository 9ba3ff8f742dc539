// The work of Store's save(), find() and load(), for a caller's thread or one of the store's.
#pragma once

#include "store/state.hpp"

namespace widelane::storage {

/// The tokens that a load is to restore, and the caller's memory for them.
struct Destination {
  TokenRange range;
  const PagedKv& kv;
  std::span<const TensorView> state;
};

void save_prefix(Store::State& store, const Prefix& prefix, const PagedKv& kv,
                 std::span<const TensorView> state);
Store::Hit::State find_prefix(Store::State& store, const Prefix& prefix, std::int64_t most,
                              bool is_counted);
/// It also promotes the fetched chunks to the nearer tiers.
Store::Loaded load_hit(Store::State& store, const Store::Hit::State& hit, Destination destination,
                       Recompute* recompute);

}  // namespace widelane::storage
