// One bitstream for each lane. Both back ends below define:
//
//   BitstreamReader  peek() returns at least the next 24 bits, in the top of a word.
//                    ahead() returns the next kAheadBits, in the bottom of a word.
//                    skip() consumes up to 24 bits.
//   BitstreamWriter  put() appends up to 24 bits, whose higher bits must be zero.
//                    allow() says how many input bits have been read.
//                    finish() returns the lengths, or kMostBitstreamBits for a bitstream
//                    that ever got kSlackBits ahead of its input.
//   LaneTable        a look-up table with a different base for each lane.
//
// put_entry(), skip_entry() and take_head() read their bit count straight from a table entry. They
// rely on the bits above the count being zero: seven of them in an encoding table, and one in a
// decoding table. take_head() returns the head in the top half of a word, whose bottom half is
// arbitrary.
#pragma once

#ifdef __CUDACC__
#include "codec/lossless/bitstreams_cuda.cuh"
#else
#include "codec/lossless/bitstreams_cpu.hpp"
#endif
