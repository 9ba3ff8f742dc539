#include "link/port.hpp"

#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

namespace widelane {
namespace {

// Never destroyed: CUDA may be gone before static objects are.
struct Shelf {
  std::mutex mutex;
  std::map<int, std::vector<Port::Kit*>> idle;

  static Shelf& get() {
    static Shelf& shelf = *new Shelf;
    return shelf;
  }
};

Port::Kit* make_kit(Device device) {
  const gpu::Scope scope(device);
  auto kit = std::make_unique<Port::Kit>();
  for (Stream& stream : kit->streams) stream = gpu::create_stream();
  kit->start = gpu::create_event();
  kit->mark = gpu::create_event();
  for (gpu::Event& event : kit->filled) event = gpu::create_event();
  for (gpu::Event& event : kit->emptied) event = gpu::create_event();
  for (gpu::Event& event : kit->passed) event = gpu::create_event();
  kit->mailbox = static_cast<Mailbox*>(gpu::allocate_pinned(sizeof(Mailbox)));
  if (kit->mailbox == nullptr) throw Error("the system refused to pin any memory");
  *kit->mailbox = {};
  kit->count = reinterpret_cast<u32*>(
      gpu::allocate(sizeof(u32), device, kit->streams[0], gpu::Lifetime::kLasting).release());
  gpu::copy(kit->count, &kit->mailbox->done, sizeof(u32), kit->streams[0]);
  gpu::synchronize(kit->streams[0]);
  return kit.release();
}

// Past this, the microseconds that a signal saves do not show.
constexpr u64 kMostWatchedBytes = 16 << 20;

// A kernel that has failed, or waits behind other work, is left to the stream.
bool appears_soon(u32& flag) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(400);
  for (u32 looks = 1; std::atomic_ref(flag).load(std::memory_order_acquire) == 0; ++looks) {
    if (looks % 4096 == 0 && std::chrono::steady_clock::now() > deadline) return false;
  }
  return true;
}

}  // namespace

void require_live(Device device, Stream stream) {
  const gpu::Scope scope(device);
  if (device.is_cuda() && gpu::is_capturing(stream)) {
    throw Error(
        "encode, decode and move cannot be captured in a CUDA graph; use encode_into and "
        "decode_into");
  }
}

Port::Port(Device device, Stream caller) : device_(device), caller_(caller) {
  Shelf& shelf = Shelf::get();
  {
    const std::lock_guard lock(shelf.mutex);
    if (auto& idle = shelf.idle[device.index]; !idle.empty()) {
      kit_ = idle.back();
      idle.pop_back();
    }
  }
  if (kit_ == nullptr) kit_ = make_kit(device);
  *kit_->mailbox = {};
}

Port::~Port() {
  if (!settled_) gpu::drain(device_);
  Shelf& shelf = Shelf::get();
  const std::lock_guard lock(shelf.mutex);
  shelf.idle[device_.index].push_back(kit_);
}

gpu::Event Port::mark(Stream stream) const {
  gpu::record(kit_->mark, stream);
  return kit_->mark;
}

void Port::follow(Stream later, Stream earlier) const {
  if (later.handle != earlier.handle) gpu::wait(later, mark(earlier));
}

void Port::fork() {
  gpu::record(kit_->start, caller_);
  forked_ = true;
}

Stream Port::own(u32 index) {
  if (!forked_) return caller_;
  if (!std::exchange(used_[index], true)) gpu::wait(kit_->streams[index], kit_->start);
  return kit_->streams[index];
}

template <class Use>
void Port::each_used(Use use) const {
  for (u32 index = 0; index < std::size(used_); ++index) {
    if (used_[index]) use(kit_->streams[index]);
  }
}

void Port::join() {
  each_used([&](Stream stream) { follow(caller_, stream); });
}

// Its own streams started after the caller's, and waiting for them is sooner than a join.
void Port::finish() {
  if (!forked_) gpu::synchronize(caller_);
  each_used([](Stream stream) { gpu::synchronize(stream); });
  settle();
  check(mailbox().status);
}

void Port::finish_with(Job job, Direction direction) {
  job.end = mailbox().ends;
  job.status = &mailbox().status;
  if (has_a_block_a_chunk(job.layout) && job.layout.tensor_bytes <= kMostWatchedBytes)
    job.signal = {kit_->count, &mailbox().done};
  run_on_gpu(job, direction, caller_);
  if (job.signal.done == nullptr || !appears_soon(mailbox().done)) return finish();
  settle();
  check(mailbox().status);
}

}  // namespace widelane
