// How kernels read the words of shared memory, and report a failure there.
#pragma once

#include "collectives/control.hpp"

namespace widelane::collectives {

/// Reads memory that the host or another GPU may be writing, past every cache.
template <class Word>
WL_DEVICE Word peek(const Word& word) {
  return *static_cast<const volatile Word*>(&word);
}

/// Fails the communicator, unless it has failed already.
WL_DEVICE void report(Control& control, Cause cause, u32 rank, u32 peer, Signature own_call = 0,
                      Signature other_call = 0) {
  volatile Failure& failure = control.failure;
  if (failure.code != 0) return;
  failure.calls[rank][peer][0] = own_call;
  failure.calls[rank][peer][1] = other_call;
  __threadfence_system();
  failure.code = Failure::code_of(cause, rank, peer);
  __threadfence_system();
}

/// Sixteen bytes of NaN, for numbers of `number_bytes`.
WL_DEVICE Quad nan_quad(u64 nan, u32 number_bytes) {
  for (u32 size = number_bytes; size < sizeof nan; size *= 2) nan |= nan << 8 * size;
  const auto low = static_cast<u32>(nan);
  const auto high = static_cast<u32>(nan >> 32);
  return {low, high, low, high};
}

}  // namespace widelane::collectives
