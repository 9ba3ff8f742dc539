// The threads that code one `fixed` tile together: a block on the GPU, where four threads share a
// row, and a single thread on the CPU, whose loops over a row the compiler vectorises. The codec is
// written once, over what both headers below define:
//
//   Share<T>, Stored, column_of()                  a thread's part of a row
//   thread_index(), row_slot(), sync_team()        its place in the team
//   sum_of_row(), max_of_row(), rotate()           across a row
//   sum_columns(), add_up(), raise_to()            across the team
//   read_share(), write_share()                    numbers in a tensor
//   put_codes(), get_codes()                       codes in a chunk
//
// On the GPU, whatever reaches across threads must be called by whole warps.
#pragma once

#ifdef __CUDACC__
#include "codec/fixed/team_cuda.cuh"
#else
#include "codec/fixed/team_cpu.hpp"
#endif

namespace widelane::WL_LEVEL {

WL_DEVICE u32 rows_at_once() { return team_threads() / kRowThreads; }

}  // namespace widelane::WL_LEVEL

#define WL_EACH_IN_SHARE(i) WL_UNROLL_SHARE for (u32 i = 0; (i) < kShare; ++(i))
