// Host to GPU. The copy engine brings the index and then each segment, which is decoded while the
// next one crosses. A raw chunk lands in the tensor, and is verified there.
#include "link/pipelines.hpp"
#include "link/port.hpp"
#include "link/tuning.hpp"

namespace widelane {
namespace {

// A lossless chunk is read a little at a time, which would wait on the link at every step.
bool can_read_directly(const Layout& layout, std::span<const std::byte> frame) {
  return layout.knows_size() && frame.size() <= link_tuning.direct_read &&
         reinterpret_cast<std::uintptr_t>(frame.data()) % sizeof(Quad) == 0 &&
         gpu::is_pinned(frame.data()) && gpu::is_pinned(&frame.back());
}

void decode_at_once(const Layout& layout, std::span<const std::byte> frame, const GpuEnd& tensor,
                    bool direct) {
  const gpu::Memory staging =
      gpu::allocate(direct ? 0 : frame.size(), tensor.device, tensor.stream);
  Port port(tensor.device, tensor.stream);
  if (!direct) gpu::copy(staging.get(), frame.data(), frame.size(), port.work());
  Job job = Job::whole(layout, tensor.data, direct ? frame.data() : staging.get(), frame.size());
  job.header = nullptr;  // The layout was read from it.
  job.status = &port.mailbox().status;
  run_on_gpu(job, Direction::kDecode, port.work());
  port.finish();
}

void decode_in_segments(const Layout& layout, const Segments& segments,
                        std::span<const std::byte> frame, const GpuEnd& tensor) {
  const bool in_place = layout.kind == Codec::Kind::kRaw;
  const u64 slot_bytes = in_place ? 0 : pad_for_copy(layout.max_bytes(0, segments.most_chunks()));
  const u64 ring_bytes = segments.slots() * slot_bytes;
  const auto index = frame.first(layout.index_end()).subspan(layout.header.bytes);
  const gpu::Memory staging =
      gpu::allocate(ring_bytes + index.size(), tensor.device, tensor.stream);
  Port port(tensor.device, tensor.stream);

  port.fork();
  gpu::copy(staging.get() + ring_bytes, index.data(), index.size(), port.copy());
  u64 offset = layout.index_end();
  for (u32 k = 0; k < segments.size(); ++k) {
    Job job = segments.job(k, tensor.data);
    const u64 end = load<u64>(&index[u64{job.first + job.count - 1} * sizeof(IndexEntry)]);
    // Frame::view has walked the index, but the bytes are the caller's and may have changed since.
    if (end < offset || end > frame.size() || end - offset > job.limit) check(Status::kBadIndex);
    job.index = staging.get() + ring_bytes + u64{job.first} * sizeof(IndexEntry);
    job.chunks = in_place ? job.raw_bytes(0) : staging.get() + k % kRingSlots * slot_bytes;
    job.begin = offset;
    job.limit = end;
    job.status = &port.mailbox().status;
    if (k >= kRingSlots && !in_place) gpu::wait(port.copy(), port.emptied(k));
    gpu::copy(job.chunks, frame.data() + offset, end - offset, port.copy());
    gpu::wait(port.work(), port.mark(port.copy()));
    run_on_gpu(job, Direction::kDecode, port.work());
    gpu::record(port.emptied(k), port.work());
    offset = end;
  }
  port.finish();
}

}  // namespace

void decode_from_host(const Layout& layout, std::span<const std::byte> frame,
                      const GpuEnd& tensor) {
  const gpu::Scope scope(tensor.device);
  if (can_read_directly(layout, frame)) return decode_at_once(layout, frame, tensor, true);
  const Segments segments(layout, Segments::kEnd, link_tuning.most_segment);
  if (segments.size() == 1) return decode_at_once(layout, frame, tensor, false);
  decode_in_segments(layout, segments, frame, tensor);
}

}  // namespace widelane
