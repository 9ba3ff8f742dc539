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
  job.header = nullptr;
  job.scratch = scratch.get();
  if (layout.kind == Codec::Kind::kRaw && layout.tensor_bytes > link_tuning.direct_write) {
    port.fork(1);
    gpu::copy(std::exchange(job.chunks, tensor.data), tensor.data, layout.tensor_bytes,
              port.copy());
    run_on_gpu(job, Direction::kEncode, port.work(0));
    port.finish();
    return layout.max_frame_bytes();
  }
  port.finish_with(job, Direction::kEncode);
  return port.mailbox().ends[0];
}

u64 encode_in_segments(const Layout& layout, const GpuEnd& tensor, std::byte* frame,
                       u64 most_segment) {
  const Segments segments(layout, Segments::kStart, most_segment);
  const u64 coded_bytes = pad_for_copy(layout.max_bytes(0, segments.most_chunks()));
  const u64 slot_bytes = coded_bytes + segments.scratch_bytes();
  const gpu::Memory staging =
      gpu::allocate(segments.slots() * slot_bytes, tensor.device, tensor.stream);
  Port port(tensor.device, tensor.stream);
  const auto job_of = [&](u32 k) {
    Job job = segments.job(k, tensor.data);
    job.index = frame + layout.header.bytes + u64{job.first} * sizeof(IndexEntry);
    job.chunks = staging.get() + k % kRingSlots * slot_bytes;
    job.scratch = job.chunks + coded_bytes;
    if (layout.knows_size()) job.begin = layout.index_end() + layout.max_bytes(0, job.first);
    job.end = &port.mailbox().ends[k % kRingSlots];
    return job;
  };

  port.fork(segments.slots());
  u64 offset = layout.index_end();
  for (u32 k = 0, queued = 0; k < segments.size(); ++k) {
    for (; queued < lesser(k + kRingSlots, segments.size()); ++queued) {
      if (queued >= kRingSlots) gpu::wait(port.work(queued), port.emptied(queued));
      run_on_gpu(job_of(queued), Direction::kEncode, port.work(queued));
      gpu::record(port.filled(queued), port.work(queued));
    }
    const Job job = job_of(k);
    if (layout.knows_size()) {
      gpu::wait(port.copy(), port.filled(k));
    } else {
      gpu::synchronize(port.filled(k));
    }
    const u64 length = layout.knows_size() ? job.limit : *job.end;
    const u64 head = lesser(length, -skew_of(frame + offset) % kCopyAlignment);
    gpu::copy(frame + offset, job.chunks, head, port.copy());
    gpu::copy(frame + offset + head, job.chunks + head, length - head, port.copy());
    gpu::record(port.emptied(k), port.copy());
    for (u32 i = 0; !layout.knows_size() && i < job.count; ++i)
      store(job.entry(i), load<u64>(job.entry(i)) + offset);
    offset += length;
  }
  port.finish();
  return offset;
}

}  // namespace

u64 encode_to_host(const Layout& layout, const GpuEnd& tensor, std::byte* frame) {
  const gpu::Scope scope(tensor.device);
  std::memcpy(frame, layout.header.quads, layout.header.bytes);
  const bool at_once =
      layout.kind == Codec::Kind::kRaw || layout.max_frame_bytes() <= link_tuning.direct_write;
  if (at_once) return encode_at_once(layout, tensor, frame);
  u64 length = 0;
  fit_in_memory(
      [&](u64 most_segment) { length = encode_in_segments(layout, tensor, frame, most_segment); });
  return length;
}

}  // namespace widelane
