// The work of Store's save(), find() and load(), for a caller's thread or one of the store's.
#pragma once

#include "link/pages.hpp"
#include "store/state.hpp"

namespace widelane::storage {

/// The tokens that a load is to restore, and the caller's memory for them.
struct Destination {
  TokenRange range;
  const PagedKv& kv;
  std::span<const TensorView> state;
  /// Whether the load adds its tokens and its decision to the metrics.
  bool is_counted = true;
};

/// The device of the cache's layers, or without any that of the state.
inline Device device_of(const PagedKv& kv, std::span<const TensorView> state) {
  return kv.layers.empty() && !state.empty() ? state.front().device : widelane::device_of(kv);
}

/// Cuts a state's tensors into runs that share a device, so that one transfer can take each run.
inline std::vector<std::span<const TensorView>> runs_by_device(std::span<const TensorView> state) {
  std::vector<std::span<const TensorView>> runs;
  while (!state.empty()) {
    std::size_t count = 1;
    while (count < state.size() && state[count].device == state.front().device) ++count;
    runs.push_back(state.first(count));
    state = state.subspan(count);
  }
  return runs;
}

void save_prefix(Store::State& store, const Prefix& prefix, const PagedKv& kv,
                 std::span<const TensorView> state);
Store::Hit::State find_prefix(Store::State& store, const Prefix& prefix, std::int64_t most,
                              bool is_counted);
/// It also promotes the fetched chunks to the nearer tiers.
Store::Loaded load_hit(Store::State& store, const Store::Hit::State& hit, Destination destination,
                       Recompute* recompute);

}  // namespace widelane::storage
