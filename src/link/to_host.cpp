// GPU to host. Kernels write the index straight into the frame, and the copy engine brings the
// chunks. It needs their length on the host, so for lossless the host reads each segment's as it is
// coded.
#include <utility>

#include "link/pipelines.hpp"
#include "link/port.hpp"
#include "link/tuning.hpp"

namespace widelane {
namespace {

u64 encode_at_once(const Layout& layout, const GpuEnd& tensor, std::byte* frame) {
  const gpu::Memory scratch =
      gpu::allocate(scratch_bytes(layout, layout.chunks), tensor.device, tensor.stream);
  Port port(tensor.device, tensor.stream);
  Job job = Job::whole(layout, tensor.data, frame, layout.max_frame_bytes());
  job.scratch = scratch.get();
  if (layout.kind == Codec::Kind::kRaw && layout.tensor_bytes > link_tuning.direct_write) {
    port.fork();
    gpu::copy(std::exchange(job.chunks, tensor.data), tensor.data, layout.tensor_bytes,
              port.copy());
    run_on_gpu(job, Direction::kEncode, port.work());
    port.finish();
    return layout.max_frame_bytes();
  }
  port.finish_with(job, Direction::kEncode);
  return port.mailbox().ends[0];
}

u64 encode_in_segments(const Layout& layout, const GpuEnd& tensor, std::byte* frame) {
  const Segments segments(layout, Segments::kStart, link_tuning.most_segment);
  const u64 slot_bytes = pad_for_copy(layout.max_bytes(0, segments.most_chunks()));
  const u64 ring_bytes = segments.slots() * slot_bytes;
  const gpu::Memory staging = gpu::allocate(
      ring_bytes + scratch_bytes(layout, segments.most_chunks()), tensor.device, tensor.stream);
  Port port(tensor.device, tensor.stream);
  const auto job_of = [&](u32 k) {
    Job job = segments.job(k, tensor.data);
    job.index = frame + layout.header.bytes + u64{job.first} * sizeof(IndexEntry);
    job.chunks = staging.get() + k % kRingSlots * slot_bytes;
    job.scratch = staging.get() + ring_bytes;
    job.end = &port.mailbox().ends[k % kRingSlots];
    return job;
  };

  port.fork();
  u64 offset = layout.index_end();
  for (u32 k = 0, queued = 0; k < segments.size(); ++k) {
    for (; queued < lesser(k + kRingSlots - 1, segments.size()); ++queued) {
      if (queued >= kRingSlots) gpu::wait(port.work(), port.emptied(queued));
      run_on_gpu(job_of(queued), Direction::kEncode, port.work());
      gpu::record(port.filled(queued), port.work());
    }
    const Job job = job_of(k);
    gpu::synchronize(port.filled(k));
    const u64 length = *job.end;
    const u64 head = lesser(length, -skew_of(frame + offset) % kCopyAlignment);
    gpu::copy(frame + offset, job.chunks, head, port.copy());
    gpu::copy(frame + offset + head, job.chunks + head, length - head, port.copy());
    gpu::record(port.emptied(k), port.copy());
    for (u32 i = 0; i < job.count; ++i) store(job.entry(i), load<u64>(job.entry(i)) + offset);
    offset += length;
  }
  std::memcpy(frame, layout.header.quads, layout.header.bytes);
  port.finish();
  return offset;
}

}  // namespace

u64 encode_to_host(const Layout& layout, const GpuEnd& tensor, std::byte* frame) {
  const gpu::Scope scope(tensor.device);
  const bool at_once =
      layout.kind == Codec::Kind::kRaw || layout.max_frame_bytes() <= link_tuning.direct_write;
  return at_once ? encode_at_once(layout, tensor, frame)
                 : encode_in_segments(layout, tensor, frame);
}

}  // namespace widelane
