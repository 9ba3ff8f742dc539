// The block of threads that codes one `fixed` tile. On the GPU it is a thread block, in which four
// threads share a row. On the CPU it is a single thread, whose loops over a row the compiler
// vectorises. The codec is written once against what both back ends below define:
//
//   Fragment<T>, PackedFragment, column_of()   the columns of a row that one thread holds
//   thread_index(), row_slot(), sync_block()   the thread's position in the block, and the barrier
//   sum_of_row(), max_of_row(), rotate()       reductions and the Hadamard transform across a row
//   sum_columns(), block_sum(), block_max()    reductions across the block
//   read_fragment(), write_fragment()          loads and stores of numbers in a tensor
//   put_codes(), get_codes()                   packing and unpacking of codes in a chunk
//
// On the GPU, every function that communicates between threads must be called by whole warps.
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
