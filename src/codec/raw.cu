// The raw coder. One block copies each 16 KiB chunk and computes its checksum, with all of the
// chunk's loads in flight at once. It is bound by memory, or by the link when the frame is in
// pinned memory. A chunk that already lies in the tensor is only summed.
#include "codec/launch.cuh"

namespace widelane {
namespace {

constexpr u32 kThreads = 256;

// The slow path, for a tensor with any alignment or a last chunk of any length.
__device__ __noinline__ u64 copy_ragged(std::byte* to, const std::byte* from, u32 length) {
  const auto is_whole = [length](const std::byte* bytes, u32 at) {
    return at + sizeof(Quad) <= length &&
           reinterpret_cast<std::uintptr_t>(bytes) % sizeof(Quad) == 0;
  };
  const auto read = [&](u32 place) {
    const u32 at = place * sizeof(Quad);
    if (is_whole(from, at)) return load<Quad>(from + at);
    u32 words[4] = {};
    WL_UNROLL
    for (u32 i = 0; i < sizeof(Quad); ++i) {
      if (at + i < length) words[i / 4] |= u32{load<u8>(from + at + i)} << (i % 4 * 8);
    }
    return Quad{words[0], words[1], words[2], words[3]};
  };
  const auto write = [&](u32 place, const Quad& quad) {
    const u32 at = place * sizeof(Quad);
    if (to == from) return;
    if (is_whole(to, at)) return store(to + at, quad);
    const u32 words[4] = {quad.x, quad.y, quad.z, quad.w};
    WL_UNROLL
    for (u32 i = 0; i < sizeof(Quad); ++i) {
      if (at + i < length) store(to + at + i, static_cast<u8>(words[i / 4] >> (i % 4 * 8)));
    }
  };
  return copy_quads(ceil_div<u32>(length, sizeof(Quad)), read, write);
}

// For a small frame most of the time goes to instruction fetch, so the aligned path is kept short
// and the other is out of line.
WL_DEVICE u64 copy_chunk(std::byte* to, const std::byte* from, u32 length) {
  if ((reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from) | length) %
          sizeof(Quad) !=
      0)
    return copy_ragged(to, from, length);
  return copy_quads(
      length / sizeof(Quad), [from](u32 place) { return load<Quad>(from + place * sizeof(Quad)); },
      [=](u32 place, const Quad& quad) {
        if (to != from) store(to + place * sizeof(Quad), quad);
      });
}

__global__ void __launch_bounds__(kThreads) encode_raw(const __grid_constant__ Jobs jobs) {
  const Job& job = jobs.owner_of(blockIdx.x);
  const u32 i = blockIdx.x - job.ahead;
  const Chunk chunk = spaced_chunk(job, i);
  const u64 sum = copy_chunk(chunk.bytes, job.raw_bytes(i), chunk.length);
  if (threadIdx.x == 0) publish_chunk(job, i, chunk, job.seal(sum, i, chunk.length));
  signal_host(job, true);
}

// The index may be in host memory, so one thread fetches the entry asynchronously while the chunk
// is copied.
WL_DEVICE Status read_chunk(const Job& job, u32 i) {
  __shared__ IndexEntry entry;
  __shared__ Status verdict;
  Chunk chunk{};
  if (!locate_chunk(job, i, chunk)) return Status::kBadIndex;
  start_copy_to_shared(&entry, job.entry(i), sizeof entry);
  const u64 sum = copy_chunk(job.raw_bytes(i), chunk.bytes, chunk.length);
  finish_copy_to_shared();
  if (threadIdx.x == 0)
    verdict = verify_chunk(job, i, chunk, entry, job.seal(sum, i, chunk.length));
  __syncthreads();
  return verdict;
}

__global__ void __launch_bounds__(kThreads) decode_raw(const __grid_constant__ Jobs jobs) {
  const Job& job = jobs.owner_of(blockIdx.x);
  const u32 i = blockIdx.x - job.ahead;
  const Status status = read_chunk(job, i);
  if (status != Status::kOk) fail_chunk(job, i, status, threadIdx.x, kThreads);
  signal_host(job, status != Status::kOk);
}

}  // namespace

void launch_raw_encode(const Jobs& jobs, u32 /*chunk_bytes*/, Stream stream) {
  gpu::launch(encode_raw, {jobs.chunks, kThreads}, stream, jobs);
}

void launch_raw_decode(const Jobs& jobs, u32 /*chunk_bytes*/, Stream stream) {
  gpu::launch(decode_raw, {jobs.chunks, kThreads}, stream, jobs);
}

}  // namespace widelane
