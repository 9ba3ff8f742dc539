// A SIMD abstraction with 32 lanes of 32 bits, which is a warp on the GPU and a few vector
// registers on the CPU. The entropy coders are written once against it. Both back ends below
// define:
//
//   Lanes, Mask                   with the usual operators; select(), any(), or_across()
//   gather(), scatter(), tally()  table accesses with an index in each lane; look_up(), divide()
//   load_lanes(), store_lanes()   memory accesses by the first `count` lanes, `stride` bytes apart
//   load_mapped(), store_mapped() the same for several rows, with a function applied to each number
//   shift_lanes(), running_sum()  shuffles and the inclusive prefix sum
//   WL_OUTLINE, assume_shared()   for a function that is too large to inline, and its pointers
//   is_leader(), sync_lanes()     for the steps that one thread does alone
//   WordWriter, WordReader        the stack of 16-bit rANS words that all lanes share
#pragma once

#ifdef __CUDACC__
#include "codec/entropy/lanes_cuda.cuh"
#else
#include "codec/entropy/lanes_cpu.hpp"
#include "codec/entropy/words_cpu.hpp"
#endif
