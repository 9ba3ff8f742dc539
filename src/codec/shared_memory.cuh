// Access to shared memory through 32-bit shared-window addresses instead of generic pointers, for
// loops in which every instruction counts.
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
/// An optimisation barrier: the compiler cannot fold the arithmetic that produced `value` into the
/// arithmetic that uses it. It is used where folding would add instructions to the SM's busiest
/// pipe.
WL_DEVICE u32 opaque(u32 value) {
  asm("" : "+r"(value));
  return value;
}

}  // namespace widelane
