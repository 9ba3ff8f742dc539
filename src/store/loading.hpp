#pragma once

#include "store/state.hpp"

namespace widelane::storage {

struct Destination {
  TokenRange range;
  const PagedKv& kv;
  std::span<const TensorView> state;
};

Store::Loaded load_pieces(Store::State& store, const Store::Hit::State& hit,
                          const Destination& destination, Recompute* recompute);

}  // namespace widelane::storage
