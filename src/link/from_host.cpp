// Host to GPU. The copy engine brings the index and then each segment, which is decoded while the
// next one crosses. A raw chunk lands in the tensor, and is verified there.
#include "link/pipelines.hpp"
#include "link/port.hpp"
#include "link/tuning.hpp"

namespace widelane {
namespace {

// Each block's read of its entry crosses the link, which for many takes longer than one more copy.
constexpr u32 kMostChunksIndexedRemotely = 1024;

// Kernels read the frame's first `fetched` bytes from a copy, or if that is 0, all from pinned
// memory. With `in_place`, the copy engine takes raw's chunks to the tensor.
void decode_at_once(const Layout& layout, std::span<const std::byte> frame, const GpuEnd& tensor,
                    u64 fetched, bool in_place) {
  const gpu::Memory staging = gpu::allocate(fetched, tensor.device, tensor.stream);
  Port port(tensor.device, tensor.stream);
  gpu::copy(staging.get(), frame.data(), fetched, tensor.stream);
  Job job = Job::whole(layout, tensor.data, staging ? staging.get() : frame.data(), frame.size());
  job.header = nullptr;  // The layout was read from it.
  if (in_place) {
    gpu::copy(tensor.data, frame.data() + job.begin, layout.tensor_bytes, tensor.stream);
    job.chunks = tensor.data;
  }
  port.finish_with(job, Direction::kDecode);
}

void decode_in_segments(const Layout& layout, const Segments& segments,
                        std::span<const std::byte> frame, const GpuEnd& tensor) {
  const u64 slot_bytes = segments.window_bytes() + kCopyAlignment +
                         pad_for_copy(layout.max_bytes(0, segments.most_chunks()));
  const u64 ring_bytes = segments.slots() * slot_bytes;
  const auto index = frame.first(layout.index_end()).subspan(layout.header.bytes);
  const gpu::Memory staging =
      gpu::allocate(ring_bytes + index.size() + sizeof(Status), tensor.device, tensor.stream);
  Port port(tensor.device, tensor.stream);
  // Every block of a scattering kernel reads the status, which is too slow across the link.
  auto* const status = tensor.blocks != nullptr
                           ? reinterpret_cast<Status*>(staging.get() + ring_bytes + index.size())
                           : &port.mailbox().status;

  port.fork();
  if (tensor.blocks != nullptr) gpu::clear(status, sizeof(Status), port.copy());
  gpu::copy(staging.get() + ring_bytes, index.data(), index.size(), port.copy());
  u64 offset = layout.index_end();
  for (u32 k = 0; k < segments.size(); ++k) {
    std::byte* const slot = staging.get() + k % kRingSlots * slot_bytes;
    Job job = tensor.blocks != nullptr ? segments.job(k, segments.window(k, slot))
                                       : segments.job(k, tensor.data);
    const u64 end = load<u64>(&index[u64{job.first + job.count - 1} * sizeof(IndexEntry)]);
    // Frame::view has walked the index, but the bytes are the caller's and may have changed since.
    if (end < offset || end > frame.size() || end - offset > job.limit) check(Status::kBadIndex);
    job.index = staging.get() + ring_bytes + u64{job.first} * sizeof(IndexEntry);
    // The copy starts early, at an aligned address.
    const u64 skew = skew_of(frame.data() + offset);
    const u64 early = skew <= offset && skew % sizeof(Quad) == 0 ? skew : 0;
    job.chunks = slot + segments.window_bytes() + early;
    job.begin = offset;
    job.limit = end;
    job.status = status;
    if (k >= kRingSlots) gpu::wait(port.copy(), port.emptied(k));
    gpu::copy(job.chunks - early, frame.data() + offset - early, end - offset + early, port.copy());
    port.follow(port.work(k), port.copy());
    run_on_gpu(job, Direction::kDecode, port.work(k));
    gpu::record(port.emptied(k), port.work(k));
    if (tensor.blocks != nullptr)
      tensor.blocks->scatter(segments.window(k, slot), port.work(k), status);
    offset = end;
  }
  if (tensor.blocks != nullptr) {
    for (u32 k = 0; k < segments.slots(); ++k) gpu::wait(port.copy(), port.emptied(k));
    gpu::copy(&port.mailbox().status, status, sizeof(Status), port.copy());
  }
  port.finish();
}

}  // namespace

void decode_from_host(const Layout& layout, std::span<const std::byte> frame,
                      const GpuEnd& tensor) {
  const gpu::Scope scope(tensor.device);
  if (tensor.blocks != nullptr) {
    return fit_in_memory([&](u64 most_segment) {
      decode_in_segments(layout, {layout, Segments::kEnd, most_segment, true}, frame, tensor);
    });
  }
  const bool addressable =
      pinned_pool_holds(frame.data()) && skew_of(frame.data()) % sizeof(Quad) == 0;
  // A chunk of words is read a little at a time, which would wait on the link at every step.
  if (addressable && has_a_block_a_chunk(layout) && frame.size() <= link_tuning.direct_read)
    return decode_at_once(layout, frame, tensor, 0, false);
  if (layout.kind == Codec::Kind::kRaw) {
    const bool small = frame.size() <= link_tuning.direct_read;
    const u64 fetched = small ? frame.size()
                        : addressable && layout.chunks <= kMostChunksIndexedRemotely
                            ? 0
                            : layout.index_end();
    return decode_at_once(layout, frame, tensor, fetched, !small);
  }
  fit_in_memory([&](u64 most_segment) {
    const Segments segments(layout, Segments::kEnd, most_segment);
    if (segments.size() == 1) return decode_at_once(layout, frame, tensor, frame.size(), false);
    decode_in_segments(layout, segments, frame, tensor);
  });
}

}  // namespace widelane
