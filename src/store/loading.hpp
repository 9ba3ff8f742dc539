#pragma once

#include "store/state.hpp"

namespace widelane::storage {

struct Destination {
  TokenRange range;
  const PagedKv& kv;
  std::span<const TensorView> state;
};

/// `pieces` are a whole hit.
Store::Loaded load_pieces(Store::State& store, std::span<const Piece> pieces,
                          const Destination& destination, Recompute* recompute);

}  // namespace widelane::storage
