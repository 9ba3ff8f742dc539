// What the kernels of all chunk coders share: finding a chunk's job, copying to shared memory,
// copying with a fused checksum, and signalling the host.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <atomic>

#include "codec/chunk_coders.hpp"
#include "core/launch.cuh"

namespace widelane {

/// Queues the kernel that compacts chunks from their scratch slots into their frames, and writes
/// their index entries.
void launch_chunk_packing(const Jobs& jobs, Stream stream);

/// Raises a kernel's limit of dynamic shared memory to what the largest chunk needs.
template <auto kKernel>
void allow_large_smem() {
  constexpr u32 kMost = 72 << 10;
  // One bit for each device on which the limit has been raised, since that call takes a
  // microsecond.
  static std::atomic<u64> granted;
  int device = 0;
  cudaGetDevice(&device);
  const u64 bit = device < 64 ? u64{1} << device : 0;
  if ((granted & bit) == 0 &&
      cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMost) ==
          cudaSuccess)
    granted |= bit;
}

/// Launches a kernel with one block for each chunk, and `bytes` of dynamic shared memory.
template <auto kKernel, class... More>
void launch_with_smem(const Jobs& jobs, u32 threads, u32 bytes, Stream stream, More... more) {
  allow_large_smem<kKernel>();
  gpu::launch(kKernel, {jobs.chunks, threads, bytes}, stream, jobs, more...);
}

/// The warp's index in its block. The shuffle proves to the compiler that the value is
/// warp-uniform, so it emits no divergence checks around later votes.
WL_DEVICE u32 warp_index() { return __shfl_sync(~0U, threadIdx.x / 32, 0); }

/// Copies the job that owns a warp's chunk to shared memory. The compiler can see that fields read
/// from there are warp-uniform.
WL_DEVICE void copy_job_to_shared(const Jobs& jobs, u32 chunk, Job& job) {
  const auto* from = reinterpret_cast<const Quad*>(&jobs.owner_of(chunk));
  static_assert(sizeof job <= 32 * sizeof(Quad));
  const u32 place = threadIdx.x % 32;
  if (place < sizeof job / sizeof(Quad)) reinterpret_cast<Quad*>(&job)[place] = from[place];
  __syncwarp();
}

/// Ends a block that coded one chunk, and must be called by all its threads. If the job has a
/// Signal, the last block to arrive raises the host's flag. `for_host` says whether this block
/// wrote anything that the host reads after seeing the flag.
WL_DEVICE void signal_host(const Job& job, bool for_host) {
  if (job.signal.done == nullptr) return;
  __syncthreads();
  if (threadIdx.x != 0) return;
  if (job.count > 1) {
    if (for_host) {
      __threadfence_system();
    } else {
      __threadfence();
    }
    if (atomicInc(job.signal.count, job.count - 1) != job.count - 1) return;
  }
  // The host is the observer, so the fence that releases the flag needs system scope.
  __threadfence_system();
  *static_cast<volatile u32*>(job.signal.done) = 1;
}

WL_DEVICE u64 sum_over_warp(u64 value) {
  const auto sum_from = [value](u32 bit) {
    return u64{__reduce_add_sync(~0U, static_cast<u32>(value >> bit) & 0xFFFFFF)} << bit;
  };
  return sum_from(0) + sum_from(24) + sum_from(48);
}

/// A block-wide sum, which every thread receives. It is also a barrier.
WL_DEVICE u64 sum_over_block(u64 value) {
  __shared__ u64 parts[32];
  value = sum_over_warp(value);
  __syncthreads();
  if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = value;
  __syncthreads();
  return sum_over_warp(threadIdx.x % 32 < blockDim.x / 32 ? parts[threadIdx.x % 32] : 0);
}

/// Copies this thread's quads from read(place) to write(place, quad): those from `first` up to
/// `count`, `step` apart, with four loads in flight. Returns the sum of their checksum terms.
template <class Read, class Write>
WL_DEVICE u64 copy_own_quads(u32 first, u32 step, u32 count, Read read, Write write) {
  constexpr u32 kInFlight = 4;
  u64 sum = 0;
#pragma unroll 1
  for (; first < count; first += kInFlight * step) {
    Quad quads[kInFlight] = {};
    WL_UNROLL
    for (u32 k = 0; k < kInFlight; ++k) {
      if (first + k * step < count) quads[k] = read(first + k * step);
    }
    WL_UNROLL
    for (u32 k = 0; k < kInFlight; ++k) {
      if (first + k * step < count) write(first + k * step, quads[k]);
    }
    WL_UNROLL
    for (u32 k = 0; k < kInFlight; ++k) sum += checksum_term(quads[k], first + k * step);
  }
  return sum;
}

/// Copies `count` quads with the whole block, and returns the sum of all their checksum terms.
template <class Read, class Write>
WL_DEVICE u64 copy_quads(u32 count, Read read, Write write) {
  return sum_over_block(copy_own_quads(threadIdx.x, blockDim.x, count, read, write));
}

/// copy_quads() between two buffers. Both addresses and `bytes` must be multiples of 16.
WL_DEVICE u64 copy_summing(std::byte* to, const std::byte* from, u32 bytes) {
  return copy_quads(
      bytes / sizeof(Quad), [from](u32 place) { return load<Quad>(from + place * sizeof(Quad)); },
      [to](u32 place, const Quad& quad) { store(to + place * sizeof(Quad), quad); });
}

/// Starts an asynchronous copy (cp.async) into shared memory. The data is visible after
/// finish_copy_to_shared() and then a barrier. Each thread copies every blockDim.x-th quad from its
/// `first` on.
WL_DEVICE void start_copy_to_shared(void* to, const void* from, u32 bytes,
                                    u32 first = threadIdx.x) {
  constexpr u32 kAtOnce = 4;
#pragma unroll 1
  for (; first < bytes / sizeof(Quad); first += kAtOnce * blockDim.x) {
    WL_UNROLL
    for (u32 k = 0; k < kAtOnce; ++k) {
      const u32 place = first + k * blockDim.x;
      if (place < bytes / sizeof(Quad)) {
        __pipeline_memcpy_async(static_cast<Quad*>(to) + place,
                                static_cast<const Quad*>(from) + place, sizeof(Quad));
      }
    }
  }
}

WL_DEVICE void finish_copy_to_shared() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
}

/// Copies the job that owns the block's chunk to shared memory, so that reading a field never waits
/// for global memory. While that load is in flight it starts an asynchronous copy of `table`. It is
/// a barrier.
WL_DEVICE const Job& copy_job_to_shared(const Jobs& jobs, void* to = nullptr,
                                        const void* table = nullptr, u32 bytes = 0) {
  __shared__ Job job;
  Quad part{};
  const bool copies = threadIdx.x < sizeof job / sizeof(Quad);
  if (copies) part = reinterpret_cast<const Quad*>(&jobs.owner_of(blockIdx.x))[threadIdx.x];
  start_copy_to_shared(to, table, bytes);
  if (copies) reinterpret_cast<Quad*>(&job)[threadIdx.x] = part;
  __syncthreads();
  return job;
}

/// Like copy_job_to_shared(), but with kLone the only job is read straight from the kernel's
/// arguments, and there is no barrier.
template <bool kLone>
WL_DEVICE const Job& find_job(const Jobs& jobs, void* to, const void* table, u32 bytes) {
  if constexpr (kLone) start_copy_to_shared(to, table, bytes);
  return kLone ? jobs.first : copy_job_to_shared(jobs, to, table, bytes);
}

inline constexpr u32 kLineBytes = 128;

/// Stages chunk `i` in shared memory with one asynchronous copy, and completes any earlier such
/// copy. The chunk starts up to kLineBytes into `smem`, at the same offset within a 128-byte line
/// as in global memory, so that a warp moves whole cache lines to whole rows of banks.
///
/// After a barrier, every thread calls decode(chunk), which must be safe on any bytes and returns
/// whether they were valid. In parallel the threads from `first_idle` on verify the checksum, or
/// all threads do if none is idle. A chunk that fails is filled with NaN.
template <class Decode>
WL_DEVICE void decode_staged(const Job& job, u32 i, Quad* smem, u32 first_idle, Decode decode) {
  __shared__ u64 sums[32];
  __shared__ u64 wanted;
  __shared__ Status verdict;
  const auto fail = [&](Status status) {
    fail_chunk(job, i, status, threadIdx.x, blockDim.x);
    signal_host(job, true);
  };
  Chunk chunk{};
  if (!locate_chunk(job, i, chunk)) {
    finish_copy_to_shared();
    return fail(Status::kBadIndex);
  }
  const u32 skew = reinterpret_cast<std::uintptr_t>(chunk.bytes) % kLineBytes / sizeof(Quad);
  Quad* const staged = smem + skew;
  start_copy_to_shared(staged, chunk.bytes, chunk.length,
                       threadIdx.x - skew + (threadIdx.x < skew ? blockDim.x : 0));
  chunk.bytes = reinterpret_cast<std::byte*>(staged);
  const bool verifies = threadIdx.x == blockDim.x - 1;
  const IndexEntry entry = verifies ? load<IndexEntry>(job.entry(i)) : IndexEntry{};
  finish_copy_to_shared();
  __syncthreads();

  const u32 first = first_idle < blockDim.x ? first_idle : 0;
  u64 sum = 0;
  if (32 * warp_index() >= first) {
    if (verifies) {
      wanted = entry.checksum - job.seal(0, i, chunk.length);
      verdict = verify_chunk(job, i, chunk, entry, entry.checksum);
    }
    sum = sum_over_warp(copy_own_quads(
        threadIdx.x - first, blockDim.x - first, chunk.length / sizeof(Quad),
        [=](u32 place) { return staged[place]; }, [](u32, Quad) {}));
  }
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
  const bool sound = __syncthreads_and(decode(chunk)) != 0;

  sum = sum_over_warp(threadIdx.x % 32 < blockDim.x / 32 ? sums[threadIdx.x % 32] : 0);
  if (verdict == Status::kOk && sum == wanted && sound) return signal_host(job, false);
  fail(verdict != Status::kOk ? verdict : sum != wanted ? Status::kBadChecksum : Status::kBadChunk);
}

/// Copies a table into shared memory with ordinary loads. The caller must place a barrier after it.
WL_DEVICE void copy_to_shared(void* to, const void* from, u32 bytes) {
#pragma unroll 4
  for (u32 place = threadIdx.x; place < bytes / sizeof(Quad); place += blockDim.x) {
    static_cast<Quad*>(to)[place] = static_cast<const Quad*>(from)[place];
  }
}

}  // namespace widelane
