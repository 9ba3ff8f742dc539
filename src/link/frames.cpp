// encode() and decode(): which pipeline serves each pair of places.
#include <cstdlib>

#include "codec/video/frames.hpp"
#include "core/host_memory.hpp"
#include "core/inside.hpp"
#include "link/choice.hpp"
#include "link/dense.hpp"
#include "link/pages.hpp"
#include "link/survey.hpp"
#include "link/transit.hpp"

namespace widelane {
namespace {

/// Calls `use` with the job and the window of each segment of blocks on the host, in turn. A dense
/// tensor is one job, and has no window.
template <class Use>
void each_window(const Layout& layout, const GpuEnd& tensor, const std::byte* frame,
                 u64 frame_bytes, Use use) {
  if (tensor.blocks == nullptr) return use(Job::whole(layout, tensor.data, frame, frame_bytes), {});
  const Segments segments(layout, Segments::kNeither, layout.max_frame_bytes(), true);
  const auto memory = recycled_memory(segments.window_bytes());
  for (u32 k = 0; k < segments.size(); ++k) {
    const Window window = segments.window(k, memory.get());
    Job job = segments.job(k, window);
    job.begin = job.first == 0 ? layout.index_end() : layout.entry_in(frame, job.first - 1).end;
    job.limit = frame_bytes;
    if (job.begin > job.limit) check(Status::kBadIndex);
    job.header = job.first == 0 ? const_cast<std::byte*>(frame) : nullptr;
    job.index =
        const_cast<std::byte*>(frame) + layout.header.bytes + job.first * sizeof(IndexEntry);
    job.chunks = const_cast<std::byte*>(frame) + job.begin;
    use(job, window);
  }
}

Frame encode_on_host(FrameInfo info, const Layout& layout, const GpuEnd& tensor) {
  std::unique_ptr<void, decltype(&std::free)> memory(std::malloc(layout.max_frame_bytes()),
                                                     &std::free);
  if (!memory) throw Error("out of memory for a frame of " + describe(info.dtype, info.shape));
  prefer_huge_pages(memory.get(), layout.max_frame_bytes());
  std::int64_t size = 0;
  each_window(layout, tensor, static_cast<std::byte*>(memory.get()), layout.max_frame_bytes(),
              [&](Job job, const Window& window) {
                if (tensor.blocks != nullptr) tensor.blocks->gather(window, {});
                job.end = &size;
                run_on_cpu({&job, 1}, Direction::kEncode);
              });
  void* whole = memory.release();
  void* shrunk = std::realloc(whole, size);
  memory.reset(shrunk != nullptr ? shrunk : whole);
  const std::span bytes(static_cast<const std::byte*>(memory.get()), size);
  return Inside::make<Frame>(std::move(info), Device::cpu(), bytes, std::move(memory));
}

Frame encode_to_pinned(FrameInfo info, const Layout& layout, const GpuEnd& tensor) {
  const gpu::Scope scope(tensor.device);
  const u64 lead = -layout.index_end() % kCopyAlignment;  // Aligns the chunks.
  auto block = std::make_shared<PinnedBlock>(take_pinned(lead + layout.max_frame_bytes()));
  const std::span bytes(block->data() + lead, encode_to_host(layout, tensor, block->data() + lead));
  block->shrink(lead + bytes.size());
  return Inside::make<Frame>(std::move(info), Device::cpu(), bytes, std::move(block));
}

Frame encode_by_video(FrameInfo info, const GpuEnd& tensor) {
  std::shared_ptr<const void> owner;
  const auto bytes =
      video::encode_frame(info, {tensor.data, tensor.device, tensor.stream}, [&](u64 size) {
        if (tensor.device.is_cuda()) {
          const auto block = std::make_shared<PinnedBlock>(take_pinned(size));
          owner = block;
          return block->data();
        }
        const auto block = std::make_shared<std::vector<std::byte>>(size);
        owner = block;
        return block->data();
      });
  return Inside::make<Frame>(std::move(info), Device::cpu(), bytes, std::move(owner));
}

// The work on `memory` is over, and the caller's stream may not last as long as the frame.
Frame adopt(FrameInfo info, gpu::Memory memory, u64 size, const Port& port) {
  memory.get_deleter().stream = port.lasting();
  const std::span bytes(memory.get(), size);
  return Inside::make<Frame>(std::move(info), port.device(), bytes, std::move(memory));
}

Frame encode_on_gpu(FrameInfo info, const Layout& layout, const GpuEnd& tensor) {
  const gpu::Scope scope(tensor.device);
  gpu::Memory memory =
      gpu::allocate(layout.max_frame_bytes(), tensor.device, tensor.stream,
                    layout.knows_size() ? gpu::Lifetime::kLasting : gpu::Lifetime::kCall);
  gpu::Memory scratch =
      gpu::allocate(scratch_bytes(layout, layout.chunks), tensor.device, tensor.stream);
  Port port(tensor.device, tensor.stream);
  Job job = Job::whole(layout, tensor.data, memory.get(), layout.max_frame_bytes());
  job.scratch = scratch.get();
  job.end = port.mailbox().ends;
  run_on_gpu(job, Direction::kEncode, tensor.stream);
  scratch.reset();
  gpu::synchronize(tensor.stream);
  const u64 size = *job.end;
  if (!layout.knows_size()) {
    gpu::Memory exact = gpu::allocate(size, tensor.device, tensor.stream, gpu::Lifetime::kLasting);
    gpu::copy(exact.get(), memory.get(), size, tensor.stream);
    memory = std::move(exact);
  }
  port.finish();
  return adopt(std::move(info), std::move(memory), size, port);
}

Frame on_host(const Frame& frame) {
  if (!frame.device().is_cuda()) return frame;
  const auto bytes = std::make_shared<std::vector<std::byte>>(frame.size());
  frame.copy_to(*bytes);
  return Frame::view(*bytes, bytes);
}

void decode_on_host(const Layout& layout, const Frame& frame, const GpuEnd& tensor) {
  each_window(layout, tensor, frame.data(), frame.size(), [&](Job job, const Window& window) {
    Status status = Status::kOk;
    job.status = &status;
    run_on_cpu({&job, 1}, Direction::kDecode);
    check(status);
    if (tensor.blocks != nullptr) tensor.blocks->scatter(window, {});
  });
}

void decode_on_gpu(const Layout& layout, const Frame& frame, const GpuEnd& tensor) {
  const gpu::Scope scope(tensor.device);
  Port port(tensor.device, tensor.stream);
  port.finish_with(Job::whole(layout, tensor.data, frame.data(), frame.size()), Direction::kDecode);
}

}  // namespace

Frame copy_to_gpu(const Frame& frame, Device device) {
  const gpu::Scope scope(device);
  Port port(device, {});
  port.settle();  // Every copy below is waited for.
  gpu::Memory memory = gpu::allocate(frame.size(), device, port.lasting(), gpu::Lifetime::kLasting);
  if (frame.device().is_cuda()) {
    Port origin(frame.device(), {});
    origin.settle();
    copy_between(frame.size(),
                 {const_cast<std::byte*>(frame.data()), frame.device(), origin.lasting()},
                 {memory.get(), device, port.lasting()}, {uses_peer(frame.device(), device)});
  } else {
    gpu::copy(memory.get(), frame.data(), frame.size(), port.lasting());
    gpu::synchronize(port.lasting());
  }
  return adopt(frame.info(), std::move(memory), frame.size(), port);
}

Frame encode_blocks(FrameInfo info, const GpuEnd& tensor) {
  require_live(tensor.device, tensor.stream);
  const Layout layout = Layout::of(info);
  return (tensor.device.is_cuda() ? encode_to_pinned : encode_on_host)(std::move(info), layout,
                                                                       tensor);
}

void decode_blocks(const Frame& frame, const GpuEnd& tensor) {
  require_live(tensor.device, tensor.stream);
  const Layout layout = Layout::of(frame.info());
  if (!tensor.device.is_cuda()) return decode_on_host(layout, frame, tensor);
  decode_from_host(layout, {frame.data(), frame.size()}, tensor);
}

Frame encode(const TensorView& tensor, const Codec& codec, Device device, Stream stream) {
  validate_source(tensor);
  FrameInfo info = frame_info(codec, tensor.dtype, tensor.shape);
  require_live(tensor.device, stream);
  if (device.is_cuda()) const gpu::Scope usable(device);
  if (tensor.device.is_cuda() && device != tensor.device) {
    info.codec = settle_codec(choose_codec(codec, tensor, device), tensor.dtype, tensor.shape);
  }
  const Layout layout = Layout::of(info);
  const Dense dense(as_coded(tensor, info.codec), stream);
  const GpuEnd source{dense.read(), tensor.device, stream};
  const Frame frame = layout.kind == Codec::Kind::kVideo ? encode_by_video(std::move(info), source)
                      : !tensor.device.is_cuda() ? encode_on_host(std::move(info), layout, source)
                      : device.is_cuda() ? encode_on_gpu(std::move(info), layout, source)
                                         : encode_to_pinned(std::move(info), layout, source);
  if (!layout.knows_size() && layout.kind != Codec::Kind::kVideo && tensor.device.is_cuda())
    observe_ratio(layout, frame.ratio());
  return !device.is_cuda() || frame.device() == device ? frame : copy_to_gpu(frame, device);
}

void decode(const Frame& frame, const TensorView& out, Stream stream) {
  validate_target(out);
  const FrameInfo& info = frame.info();
  if (out.dtype != info.dtype || out.shape != info.shape) {
    throw Error("the frame holds " + describe(info.dtype, info.shape) + ", and the output is " +
                describe(out.dtype, out.shape));
  }
  require_live(out.device, stream);
  const Layout layout = Layout::of(info);
  const Dense dense(as_coded(out, info.codec), stream);
  const GpuEnd target{dense.data(), out.device, stream};
  if (layout.kind == Codec::Kind::kVideo) {
    video::decode_frame(on_host(frame), {target.data, out.device, stream});
  } else if (!out.device.is_cuda()) {
    decode_on_host(layout, on_host(frame), target);
  } else if (!frame.device().is_cuda()) {
    decode_from_host(layout, {frame.data(), frame.size()}, target);
  } else {
    decode_on_gpu(layout, frame.device() == out.device ? frame : copy_to_gpu(frame, out.device),
                  target);
  }
  dense.write_back();
  if (dense.is_copy() && out.device.is_cuda()) {
    const gpu::Scope scope(out.device);
    gpu::synchronize(stream);
  }
}

}  // namespace widelane
