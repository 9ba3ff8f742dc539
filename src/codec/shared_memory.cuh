// Shared memory by its own 32-bit addresses, for loops in which every instruction counts.
#pragma once

#include "core/portable.hpp"

namespace widelane {

WL_DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}
template <class T>
WL_DEVICE T* shared_at(u32 address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}
/// Keeps the compiler from folding the steps before into those after, where that makes more work
/// for the SM's one busy pipe.
WL_DEVICE u32 opaque(u32 value) {
  asm("" : "+r"(value));
  return value;
}

}  // namespace widelane
