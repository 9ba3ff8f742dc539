// A string of bits for each lane. Both headers below define:
//
//   BitstreamReader   peek() has the next 24 bits or more at its top, and ahead() the next
//   kAheadBits
//                  at its bottom. skip() passes up to 23
//   BitstreamWriter   put() takes up to 23 bits, with nothing above them. finish() gives the
//   lengths,
//                  or kMostBitstreamBits for one that passed kSlackBits more than allow() was told
//   LaneTable      a table that starts at another place for each lane
//
// put_entry() and take_head() find the count in a table's entry, whose next bits are zero: seven
// of an encoder's, one of a decoder's. Only the top half of what take_head() returns is the head.
#pragma once

#ifdef __CUDACC__
#include "codec/lossless/bitstreams_cuda.cuh"
#else
#include "codec/lossless/bitstreams_cpu.hpp"
#endif
