// The sizes by which a large tensor is cut into pieces. The planner's model of a sum uses them too.
#pragma once

#include <bit>

#include "core/portable.hpp"

namespace widelane::collectives {

/// While the first piece goes up and the last comes down, half of the link idles. So a tensor is
/// cut into this many rounds, as far as the sizes below allow.
constexpr u64 kWantedRounds = 8;
/// A smaller piece costs more to queue than it takes to cross.
constexpr u64 kLeastWantedPieceBytes = 1 << 20;

/// The largest piece, unless the caller sets one. Each round costs the caller's stream several
/// launches, so pieces are as large as a modest amount of shared memory allows. Among more than two
/// ranks, a round has a piece for each rank.
constexpr u64 default_piece_bytes(u32 ranks) {
  return (8 << 20) / (ranks == 2 ? 1 : std::bit_ceil(ranks));
}

}  // namespace widelane::collectives
