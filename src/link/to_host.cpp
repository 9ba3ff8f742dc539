// GPU to host. A kernel writes a small frame straight into pinned memory. A large one goes by the
// copy engine, and so does its index, whose small writes would hold up the link.
#include "link/pipelines.hpp"
#include "link/port.hpp"
#include "link/tuning.hpp"

namespace widelane {
namespace {

u64 write_directly(const Layout& layout, const GpuEnd& tensor, std::byte* frame) {
  const gpu::Memory scratch =
      gpu::allocate(scratch_bytes(layout, layout.chunks), tensor.device, tensor.stream);
  Port port(tensor.device, tensor.stream);
  Job job = Job::whole(layout, tensor.data, frame, layout.max_frame_bytes());
  job.header = nullptr;
  job.scratch = scratch.get();
  port.finish_with(job, Direction::kEncode);
  return port.mailbox().ends[0];
}

// The chunks are the tensor itself, and are summed while they are copied.
u64 copy_raw(const Layout& layout, const GpuEnd& tensor, std::byte* frame) {
  const gpu::Memory index = gpu::allocate(layout.index_bytes(), tensor.device, tensor.stream);
  Port port(tensor.device, tensor.stream);
  port.fork();
  gpu::copy(frame + layout.index_end(), tensor.data, layout.tensor_bytes, port.copy());
  Job job = Job::whole(layout, tensor.data, frame, layout.max_frame_bytes());
  job.header = nullptr;
  job.index = index.get();
  job.chunks = tensor.data;
  run_on_gpu(job, Direction::kEncode, port.work(0));
  gpu::copy(frame + layout.header.bytes, index.get(), layout.index_bytes(), port.work(0));
  port.finish();
  return layout.max_frame_bytes();
}

// The copy engine needs lengths on the host, so for lossless the host reads each segment's as it is
// coded. The index counts from each segment's start, until the host adds where that came to lie.
u64 encode_in_segments(const Layout& layout, const GpuEnd& tensor, std::byte* frame,
                       u64 most_segment) {
  const Segments segments(layout, Segments::kStart, most_segment, tensor.blocks != nullptr);
  const u64 coded_bytes = pad_for_copy(layout.max_bytes(0, segments.most_chunks()));
  const u64 slot_bytes =
      segments.window_bytes() + coded_bytes + pad_for_copy(segments.scratch_bytes());
  const u64 ring_bytes = segments.slots() * slot_bytes;
  const gpu::Memory staging =
      gpu::allocate(ring_bytes + layout.index_bytes(), tensor.device, tensor.stream);
  Port port(tensor.device, tensor.stream);
  const auto slot_of = [&](u32 k) { return staging.get() + k % kRingSlots * slot_bytes; };
  const auto job_of = [&](u32 k) {
    Job job = tensor.blocks != nullptr ? segments.job(k, segments.window(k, slot_of(k)))
                                       : segments.job(k, tensor.data);
    job.index = staging.get() + ring_bytes + u64{job.first} * sizeof(IndexEntry);
    job.chunks = slot_of(k) + segments.window_bytes();
    job.scratch = job.chunks + coded_bytes;
    job.end = &port.mailbox().ends[k % kRingSlots];
    return job;
  };

  port.fork();
  std::byte* entry = frame + layout.header.bytes;
  std::vector<u64> starts{layout.index_end()};
  for (u32 k = 0, queued = 0; k < segments.size(); ++k) {
    for (; queued < lesser(k + kRingSlots, segments.size()); ++queued) {
      if (tensor.blocks != nullptr)
        tensor.blocks->gather(segments.window(queued, slot_of(queued)), port.work(queued));
      if (queued >= kRingSlots) gpu::wait(port.work(queued), port.emptied(queued));
      run_on_gpu(job_of(queued), Direction::kEncode, port.work(queued));
      gpu::record(port.filled(queued), port.work(queued));
    }
    const Job job = job_of(k);
    layout.knows_size() ? gpu::wait(port.copy(), port.filled(k)) : gpu::synchronize(port.filled(k));
    if (k + 1 == segments.size()) {
      gpu::copy(entry, staging.get() + ring_bytes, layout.index_bytes(), port.copy());
      gpu::record(port.passed(0), port.copy());
    }
    std::byte* to = frame + starts.back();
    const u64 length = layout.knows_size() ? job.limit : *job.end;
    const u64 head = lesser(length, -skew_of(to) % kCopyAlignment);
    gpu::copy(to, job.chunks, head, port.copy());
    gpu::copy(to + head, job.chunks + head, length - head, port.copy());
    gpu::record(port.emptied(k), port.copy());
    starts.push_back(starts.back() + length);
  }
  gpu::synchronize(port.passed(0));
  for (u32 k = 0; k < segments.size(); ++k) {
    for (u32 i = 0; i < segments[k].count; ++i, entry += sizeof(IndexEntry))
      store(entry, load<u64>(entry) + starts[k]);
  }
  port.finish();
  return starts.back();
}

}  // namespace

u64 encode_to_host(const Layout& layout, const GpuEnd& tensor, std::byte* frame) {
  const gpu::Scope scope(tensor.device);
  std::memcpy(frame, layout.header.quads, layout.header.bytes);
  const bool is_dense = tensor.blocks == nullptr;
  if (is_dense && layout.max_frame_bytes() <= link_tuning.direct_write)
    return write_directly(layout, tensor, frame);
  if (is_dense && layout.kind == Codec::Kind::kRaw) return copy_raw(layout, tensor, frame);
  u64 length = 0;
  fit_in_memory(
      [&](u64 most_segment) { length = encode_in_segments(layout, tensor, frame, most_segment); });
  return length;
}

}  // namespace widelane
