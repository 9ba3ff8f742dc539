// Runs jobs on the CPU, with one task for each chunk of every job.
#include <algorithm>
#include <atomic>
#include <thread>
#include <utility>
#include <vector>

#include "codec/chunk_coders.hpp"
#include "codec/cpu_kernels.hpp"
#include "codec/lossless/scratch.hpp"
#include "core/cpu_level.hpp"
#include "core/threads.hpp"

namespace widelane {
namespace {

u64 checksum_of(const Job& job, u32 i, const Chunk& chunk) {
  return checksum({chunk.bytes, chunk.length}, job.layout.header.checksum, job.first + i);
}

// The running sum of a job's chunk lengths. A chunk of variable length gets its offset once the
// chunk before it has a length. Tasks start in order, so that chunk is already being coded, and the
// wait is short.
struct OffsetScan {
  std::atomic<u32> next_chunk{0};
  u64 used = 0;

  u64 claim(u32 i, u32 length) {
    while (next_chunk.load(std::memory_order_acquire) != i) std::this_thread::yield();
    const u64 offset = std::exchange(used, used + length);
    next_chunk.store(i + 1, std::memory_order_release);
    return offset;
  }
};

void encode_and_append(const Job& job, u32 i, OffsetScan& scan) {
  alignas(64) std::byte slot[lossless::kMaxSlotBytes];
  const u32 length = chunk_coder_of(job.layout).encode_on_cpu(job, i, slot);
  const u64 sum = checksum_of(job, i, {slot, length, 0});
  const Chunk chunk = job.chunk_at(scan.claim(i, length), length);
  std::memcpy(chunk.bytes, slot, length);
  publish_chunk(job, i, chunk, sum);
}

void encode_spaced(const Job& job, u32 i) {
  const Chunk chunk = spaced_chunk(job, i);
  chunk_coder_of(job.layout).encode_on_cpu(job, i, chunk.bytes);
  publish_chunk(job, i, chunk, checksum_of(job, i, chunk));
}

Status decode_chunk(const Job& job, u32 i) {
  if (is_left_to_other_version(job)) return Status::kOk;
  Chunk chunk{};
  if (!locate_chunk(job, i, chunk)) return Status::kBadIndex;
  const Status status =
      verify_chunk(job, i, chunk, load<IndexEntry>(job.entry(i)), checksum_of(job, i, chunk));
  if (status != Status::kOk) return status;
  const bool sound = chunk_coder_of(job.layout).decode_on_cpu(job, i, chunk);
  return sound ? Status::kOk : Status::kBadChunk;
}

}  // namespace

const CpuKernels& cpu_kernels() {
#ifdef __x86_64__
  if (cpu_level() == CpuLevel::kAvx512) return avx512::kKernels;
  if (cpu_level() == CpuLevel::kAvx2) return avx2::kKernels;
#endif
  return baseline::kKernels;
}

void run_on_cpu(std::span<Job> jobs, Direction direction) {
  u32 chunks = 0;
  std::size_t bytes = 0;
  for (Job& job : jobs) {
    chunk_coder_of(job.layout);  // Refuses video here, since the tasks below must not throw.
    job.ahead = std::exchange(chunks, chunks + job.count);
    bytes += lesser(job.layout.tensor_bytes, job.count * job.layout.band_bytes());
  }
  std::vector<OffsetScan> scans(jobs.size());
  std::atomic_flag reporting;
  // Decoding threads take chunks that are far apart, so that they do not all wait while the
  // operating system zeroes the same huge page of the output.
  const u32 stretches =
      direction == Direction::kDecode ? lesser<u32>(greater(chunks, 1U), cpu_threads()) : 1;
  const u64 stretch = ceil_div(chunks, stretches);
  parallel_for(stretch * stretches, bytes, [&](std::size_t index) {
    const u64 task = index % stretches * stretch + index / stretches;
    if (task >= chunks) return;
    const auto found = std::ranges::upper_bound(jobs, task, {}, &Job::ahead) - 1;
    const Job& job = *found;
    const auto i = static_cast<u32>(task - job.ahead);
    if (direction == Direction::kEncode) {
      if (job.layout.knows_size()) return encode_spaced(job, i);
      return encode_and_append(job, i, scans[found - jobs.begin()]);
    }
    if (const Status status = decode_chunk(job, i); status != Status::kOk) {
      while (reporting.test_and_set(std::memory_order_acquire)) std::this_thread::yield();
      fail_chunk(job, i, status, 0, 1);
      reporting.clear(std::memory_order_release);
    }
  });
}

}  // namespace widelane
