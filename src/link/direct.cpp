// Coding that needs no pipeline: one kernel on a small frame, or the host's own work.
#include <atomic>
#include <cstdlib>

#include "codec/video/frames.hpp"
#include "core/clock.hpp"
#include "core/inside.hpp"
#include "link/routes.hpp"
#include "link/tuning.hpp"

namespace widelane {
namespace {

/// Runs a job on the caller's stream, and waits for it. Returns the end that an encoder reports.
std::int64_t run_and_wait(Job job, Direction direction, const DeviceStream& stream) {
  struct Mailbox {
    std::int64_t end;
    Status status;
    u32 done;
  };
  struct Reporter {
    std::shared_ptr<std::byte> mailbox;
    gpu::Memory count;
  };
  static auto& pool = *new DevicePool<Reporter>;
  const auto reporter = pool.borrow(stream.device, [&] {
    const DeviceStream utility = utility_stream(stream.device);
    Reporter made{
        pinned_mailbox(sizeof(Mailbox)),
        gpu::allocate(sizeof(u32), utility.device, utility.stream, gpu::Lifetime::kLasting)};
    gpu::copy(made.count.get(), made.mailbox.get(), sizeof(u32), utility.stream);
    synchronize(utility);
    return made;
  });
  Mailbox& mailbox = *reinterpret_cast<Mailbox*>(reporter->mailbox.get()) = {};
  job.end = &mailbox.end;
  job.status = &mailbox.status;
  // The host sees a flag some microseconds before the stream's end, which shows only on a short
  // job.
  if (job.layout.has_block_per_chunk() && job.layout.tensor_bytes <= 16 << 20)
    job.signal = {reinterpret_cast<u32*>(reporter->count.get()), &mailbox.done};
  run_on_gpu(job, direction, stream.stream);
  // A kernel that has failed, or waits behind other work, is left to the stream.
  const double deadline = now() + 400e-6;
  for (u32 looks = 1; std::atomic_ref(mailbox.done).load(std::memory_order_acquire) == 0; ++looks) {
    if (job.signal.done == nullptr || (looks % 4096 == 0 && now() > deadline)) {
      gpu::synchronize(stream.stream);
      break;
    }
  }
  if (direction == Direction::kDecode) check(mailbox.status);
  return mailbox.status == Status::kOk ? mailbox.end : -1;
}

/// Calls `use` with each job of a frame on the host, and its window. A dense tensor is one job.
template <class Use>
void each_window(const FrameInfo& info, const Operand& tensor, const std::byte* frame,
                 u64 frame_bytes, Use use) {
  if (!tensor.blocks) return use(Job::whole(Layout::of(info), tensor.data, frame, frame_bytes), {});
  const Plan plan({info}, {.depth = 2 * link_tuning.most_window, .is_paged = true});
  for (const auto& segment : plan.segments) {
    Window window = plan.window(segment[0]);
    const auto memory = recycled_memory(window.last - window.first);
    window.data = memory.get();
    Job job = plan.job(segment[0]);
    if (job.first > 0) job.begin = job.layout.entry_in(frame, job.first - 1).end;
    job.limit = frame_bytes;
    if (job.begin > job.limit) check(Status::kBadIndex);
    job.tensor = offset_by(window.data, -window.first);
    job.header = job.first == 0 ? offset_by(frame, 0) : nullptr;
    job.index = offset_by(frame, job.layout.header.bytes + job.first * sizeof(IndexEntry));
    job.chunks = offset_by(frame, job.begin);
    use(job, window);
  }
}

Frame encode_by_video(const Item& item, const DeviceStream& stream) {
  const gpu::Scope scope(stream.device);
  PinnedBlock pinned;
  const auto pageable = std::make_shared<std::vector<std::byte>>();
  const auto bytes = video::encode_frame(
      item.info, {item.tensor.data, stream.device, stream.stream}, [&](u64 size) {
        if (stream.device.is_cuda()) return (pinned = PinnedBlock(size)).data();
        pageable->resize(size);
        return pageable->data();
      });
  if (stream.device.is_cuda()) return pinned_frame(item.info, std::move(pinned), 0, bytes.size());
  return Inside::make<Frame>(item.info, Device::cpu(), bytes, pageable);
}

}  // namespace

std::optional<Frame> encode_directly(const FrameInfo& info, const TensorView& view, Stream on) {
  const Layout layout = Layout::of(info);
  if (layout.max_frame_bytes() > link_tuning.direct_write) return {};
  const DeviceStream stream{view.device, on};
  const auto range =
      gpu::trace([&] { return name_of("encode", {&view, 1}, view.device, Device::cpu()); });
  const gpu::Scope scope(stream.device);
  const Operand tensor = Operand::reading(as_coded(view, info.codec), on);
  const u64 lead = -layout.index_end() % kCopyAlignment;
  PinnedBlock block(lead + layout.max_frame_bytes());
  const gpu::Memory scratch =
      gpu::allocate(scratch_bytes(layout, layout.chunks), stream.device, stream.stream);
  Job job = Job::whole(layout, tensor.data, block.data() + lead, layout.max_frame_bytes());
  std::memcpy(std::exchange(job.header, nullptr), layout.header.quads, layout.header.bytes);
  job.scratch = scratch.get();
  const u64 size = reported_end(run_and_wait(job, Direction::kEncode, stream));
  observe_ratio(layout, size - layout.index_end());
  return pinned_frame(info, std::move(block), lead, size);
}

bool decode_directly(const Frame& frame, const TensorView& out, Stream on) {
  const DeviceStream stream{out.device, on};
  const Layout layout = Layout::of(frame.info());
  // A warp reads its chunk a little at a time, which would wait on the link at every step.
  const bool is_in_reach =
      frame.device() == stream.device ||
      (!frame.device().is_cuda() && frame.size() <= link_tuning.direct_read &&
       layout.has_block_per_chunk() && misalignment(frame.data()) % sizeof(Quad) == 0 &&
       pinned_pool_holds(frame.data()));
  if (!is_in_reach || frame.info().codec.channel_axis >= 0 || !is_dense(out)) return false;
  const auto range =
      gpu::trace([&] { return name_of("decode", {&out, 1}, frame.device(), out.device); });
  const gpu::Scope scope(stream.device);
  Job job = Job::whole(layout, out.data, frame.data(), frame.size());
  job.header = nullptr;  // The layout was read from it.
  run_and_wait(job, Direction::kDecode, stream);
  return true;
}

Frame encode_by_host(const Item& item, const DeviceStream& stream) {
  const FrameInfo& info = item.info;
  if (info.codec.is_host_driven()) return encode_by_video(item, stream);
  const u64 most = Layout::of(info).max_frame_bytes();
  std::unique_ptr<void, decltype(&std::free)> memory(std::malloc(most), &std::free);
  if (!memory)
    throw OutOfMemory("out of memory for a frame of " + describe(info.dtype, info.shape));
  prefer_huge_pages(memory.get(), most);
  std::int64_t size = 0;
  each_window(info, item.tensor, static_cast<std::byte*>(memory.get()), most,
              [&](Job job, const Window& window) {
                if (item.tensor.blocks) item.tensor.blocks->gather(window, {});
                job.end = &size;
                run_on_cpu({&job, 1}, Direction::kEncode);
              });
  void* whole = memory.release();
  void* shrunk = std::realloc(whole, size);
  memory.reset(shrunk != nullptr ? shrunk : whole);
  const std::span bytes(static_cast<const std::byte*>(memory.get()), size);
  return Inside::make<Frame>(info, Device::cpu(), bytes, std::move(memory));
}

void decode_by_host(const Frame& frame, const Operand& tensor, const DeviceStream& stream) {
  if (frame.info().codec.is_host_driven()) {
    video::decode_frame(frame, {tensor.data, stream.device, stream.stream});
  } else {
    each_window(frame.info(), tensor, frame.data(), frame.size(),
                [&](Job job, const Window& window) {
                  Status status = Status::kOk;
                  job.status = &status;
                  run_on_cpu({&job, 1}, Direction::kDecode);
                  check(status);
                  if (tensor.blocks) tensor.blocks->scatter(window, {});
                });
  }
  if (!tensor.write_back) return;
  tensor.write_back(stream.stream, tensor.status);
  synchronize(stream);
}

}  // namespace widelane
