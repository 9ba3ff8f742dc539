// 32 lanes of 32 bits that run in step: a warp on the GPU, a few vector registers on the CPU. The
// entropy coders are written once, over what both headers below define:
//
//   Lanes, Mask                   with the usual operators; select(), any(), or_across()
//   gather(), tally(), look_up()  tables indexed by lane; divide()
//   load_lanes(), store_lanes()   the first `count` lanes, `stride` bytes apart
//   load_mapped(), store_mapped() the same, through a function of one number
//   shift_lanes(), running_sum()  and other moves between lanes
//   WL_OUTLINE, assume_shared()   for a function that is too large to inline, and its pointers
//   is_leader(), sync_lanes()     for the steps that one thread does alone
//   WordWriter, WordReader        a stack of 16-bit words that all lanes share
#pragma once

#ifdef __CUDACC__
#include "codec/entropy/lanes_cuda.cuh"
#else
#include "codec/entropy/lanes_cpu.hpp"
#include "codec/entropy/words_cpu.hpp"
#endif
