// The threads that code one `fixed` tile together: a block on the GPU, where four threads share a
// row, and a single thread on the CPU, whose loops over a row the compiler vectorises. The codec is
// written once, over what both headers below define:
//
//   Share<T>, Stored, column_of()                  a thread's part of a row
//   thread_index(), row_slot(), sync_block()        its place in the team
//   sum_of_row(), max_of_row(), rotate()           across a row
//   sum_columns(), block_sum(), block_max()            across the team
//   read_fragment(), write_fragment()                    numbers in a tensor
//   put_codes(), get_codes()                       codes in a chunk
//
// On the GPU, whatever reaches across threads must be called by whole warps.
#pragma once

#ifdef __CUDACC__
#include "codec/fixed/block_cuda.cuh"
#else
#include "codec/fixed/block_cpu.hpp"
#endif

namespace widelane::WL_LEVEL {

WL_DEVICE u32 rows_at_once() { return block_threads() / kRowThreads; }

}  // namespace widelane::WL_LEVEL

#define WL_EACH_IN_FRAGMENT(i) WL_UNROLL_FRAGMENT for (u32 i = 0; (i) < kFragmentSize; ++(i))
