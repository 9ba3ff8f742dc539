// What every codec's kernels share: finding a chunk's job, and copying with a checksum.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "codec/job.hpp"
#include "core/gpu.hpp"

namespace widelane {

/// The jobs of one launch, whose chunks are numbered through. A lone job needs no table.
struct Jobs {
  Job first;
  const Job* table;
  u32 count;
  u32 chunks;

  [[nodiscard]] WL_DEVICE const Job& owner_of(u32 chunk) const {
    if (count == 1) return first;
    u32 low = 0;
    for (u32 high = count; high - low > 1;) {
      const u32 middle = (low + high) / 2;
      if (table[middle].ahead <= chunk) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return table[low];
  }
};

/// The jobs share their kind of number. `chunk_bytes` is the largest of their layouts'.
void launch_raw(const Jobs& jobs, Direction direction, cudaStream_t stream);
void launch_fixed(const Jobs& jobs, u32 chunk_bytes, Direction direction, cudaStream_t stream);
void launch_lossless_encode(const Jobs& jobs, cudaStream_t stream);
void launch_lossless_decode(const Jobs& jobs, cudaStream_t stream);
void launch_panels_encode(const Jobs& jobs, cudaStream_t stream);
void launch_panels_decode(const Jobs& jobs, cudaStream_t stream);
/// Moves chunks from their slots in the scratch to their frames, and enters them in the index.
void launch_chunk_packing(const Jobs& jobs, cudaStream_t stream);

/// The same in all of a warp's threads in a way that the compiler can see, which spares it checks
/// for divergence around every vote.
WL_DEVICE u32 warp_index() { return __shfl_sync(~0U, threadIdx.x / 32, 0); }

/// Copies the job of a warp's chunk to shared memory. What is read from there is, as the compiler
/// can see, the same in all its threads.
WL_DEVICE void share_job(const Jobs& jobs, u32 chunk, Job& job) {
  const auto* from = reinterpret_cast<const Quad*>(&jobs.owner_of(chunk));
  static_assert(sizeof job <= 32 * sizeof(Quad));
  const u32 place = threadIdx.x % 32;
  if (place < sizeof job / sizeof(Quad)) reinterpret_cast<Quad*>(&job)[place] = from[place];
  __syncwarp();
}

/// Ends a block that had one chunk. The last one tells a host that is watching. Only what was
/// written `for_host` has to cross the link before that.
WL_DEVICE void sign_off(const Job& job, bool for_host) {
  if (job.signal.done == nullptr) return;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for_host ? __threadfence_system() : __threadfence();
  if (job.count > 1) {
    if (atomicInc(job.signal.count, job.count - 1) != job.count - 1) return;
    __threadfence();
  }
  *static_cast<volatile u32*>(job.signal.done) = 1;
}

WL_DEVICE u64 sum_over_warp(u64 value) {
  WL_UNROLL
  for (int step = 1; step < 32; step *= 2) value += __shfl_xor_sync(~0U, value, step);
  return value;
}

/// Every thread gets the sum. It is also a barrier.
template <u32 kThreads>
WL_DEVICE u64 sum_over_block(u64 value) {
  __shared__ u64 parts[kThreads / 32];
  value = sum_over_warp(value);
  __syncthreads();
  if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = value;
  __syncthreads();
  u64 sum = 0;
  for (const u64 part : parts) sum += part;
  return sum;
}

/// Passes `count` quads from read(place) to write(place, quad), four for each thread at a time.
/// Returns the sum of their checksum terms.
template <u32 kThreads, class Read, class Write>
WL_DEVICE u64 pass_quads(u32 count, Read read, Write write) {
  constexpr u32 kInFlight = 4;
  u64 sum = 0;
  for (u32 first = threadIdx.x; first < count; first += kInFlight * kThreads) {
    Quad quads[kInFlight];
    WL_UNROLL
    for (u32 k = 0; k < kInFlight; ++k) {
      if (first + k * kThreads < count) quads[k] = read(first + k * kThreads);
    }
    WL_UNROLL
    for (u32 k = 0; k < kInFlight; ++k) {
      if (first + k * kThreads >= count) break;
      write(first + k * kThreads, quads[k]);
      sum += checksum_term(quads[k], first + k * kThreads);
    }
  }
  return sum_over_block<kThreads>(sum);
}

/// The same between aligned memory, for a multiple of 16 bytes.
template <u32 kThreads>
WL_DEVICE u64 copy_summing(std::byte* to, const std::byte* from, u32 bytes) {
  return pass_quads<kThreads>(
      bytes / sizeof(Quad), [from](u32 place) { return load<Quad>(from + place * sizeof(Quad)); },
      [to](u32 place, const Quad& quad) { store(to + place * sizeof(Quad), quad); });
}

/// Finds chunk `i`, has `read` return the sum of its checksum's terms, and judges it. The index may
/// be across the link, so one thread reads it, in the background.
template <class Read>
WL_DEVICE Status read_chunk(const Job& job, u32 i, Read read) {
  __shared__ IndexEntry entry;
  __shared__ Status verdict;
  Chunk chunk{};
  if (!locate_chunk(job, i, chunk)) return Status::kBadIndex;
  if (threadIdx.x == 0) __pipeline_memcpy_async(&entry, job.entry(i), sizeof entry);
  __pipeline_commit();
  const u64 sum = read(chunk);
  __pipeline_wait_prior(0);
  if (threadIdx.x == 0)
    verdict = verify_chunk(job, i, chunk, entry, job.seal(sum, i, chunk.length));
  __syncthreads();
  return verdict;
}

/// Copies a table into shared memory. The caller places the barrier.
WL_DEVICE void share_table(void* to, const void* from, u32 bytes) {
#pragma unroll 4
  for (u32 place = threadIdx.x; place < bytes / sizeof(Quad); place += blockDim.x) {
    static_cast<Quad*>(to)[place] = static_cast<const Quad*>(from)[place];
  }
}

}  // namespace widelane
