// A stream only ever waits for an event that has been recorded, and no kernel waits for the host or
// for another kernel. So no order in which the GPU or the threads run can deadlock it.
#include "link/pipeline.hpp"

#include <algorithm>
#include <atomic>
#include <utility>

#include "link/bridge.hpp"

namespace widelane {
namespace {

constexpr u32 kLaunchesAhead = 3;

std::atomic<u64>& held_on(Device device) {
  static auto& bytes = *new std::vector<std::atomic<u64>>(gpu_count());
  return bytes.at(device.index);
}

}  // namespace

/// Transfers share a set only if they come from one stream and have the same role on it. So none is
/// queued behind another that it would not have followed anyway.
struct Endpoint::StreamSet {
  std::array<std::shared_ptr<const Stream>, 1 + kKernelStreams> streams;
  DeviceStream caller;
  bool is_sink = false;
  u32 next_turn = 0;
  std::mutex mutex;
  StreamEvent last_timed_end;
  /// When the latest queued encoding could start, and when it had read its source.
  StreamEvent last_start, last_read;
  std::optional<Bridge> bridge;
};

void Endpoint::fork(bool is_sink, u32 segments) {
  static std::mutex mutex;
  static auto& sets = *new std::vector<std::shared_ptr<StreamSet>>;
  const std::lock_guard lock(mutex);
  auto found = std::ranges::find_if(
      sets, [&](const auto& set) { return set->caller == caller && set->is_sink == is_sink; });
  if (found == sets.end()) {
    found = std::ranges::find_if(sets, [&](const auto& set) {
      return set->caller.device == caller.device && set.use_count() == 1;
    });
  }
  if (found == sets.end()) {
    auto made = std::make_shared<StreamSet>();
    for (auto& stream : made->streams) stream = borrow_stream(caller.device);
    found = sets.insert(found, std::move(made));
  }
  streams_ = *found;
  streams_->caller = caller;
  streams_->is_sink = is_sink;
  first_turn_ =
      std::exchange(streams_->next_turn, (streams_->next_turn + segments) % kKernelStreams);
}

// A stream is told to wait for the caller only when first used, so that the first kernel goes
// early.
DeviceStream Endpoint::use(u32 index) {
  if (!streams_ || (index == 0 ? copies_in_line_ : kernels_in_line_)) return caller;
  const DeviceStream stream{caller.device, *streams_->streams[index]};
  if (!std::exchange(is_used_[index], true)) start_.precede(stream);
  return stream;
}

void Endpoint::join_kernels(const DeviceStream& later) {
  if (!streams_ && caller.device.is_cuda()) follow(later, caller);
  for (u32 index = 1; index < is_used_.size(); ++index) {
    if (is_used_[index]) follow(later, use(index));
  }
}

Pipeline::Pipeline(const Path& path, std::shared_ptr<Source> source, std::shared_ptr<Sink> sink,
                   u64 bytes, std::optional<TransferKind> sample)
    : path_(path),
      source_(std::move(source)),
      sink_(std::move(sink)),
      transport_(path.route, bytes),
      events_(greater(source_->slots, 1U)),
      sample_(sample) {
  const auto allocate_slots = [&](Endpoint& end, Stage& stage, const DeviceStream& caller) {
    end.caller = caller;
    if (path.mode != Mode::kBlocking)
      utility_stream(caller.device);  // release() cannot fail to get it.
    std::vector<u64> sizes(source_->slots);
    for (u32 k = 0; k < source_->segments; ++k)
      sizes[k % sizes.size()] = greater(sizes[k % sizes.size()], pad_for_copy(stage.slot_bytes(k)));
    u64 total = stage.shared_bytes;
    for (const u64 size : sizes) total += size;
    std::byte* next = stage.ring =
        stage.memory.emplace_back(gpu::allocate(total, caller.device, caller.stream)).get();
    for (const u64 size : sizes) end.slots_.push_back(std::exchange(next, next + size));
    stage.shared = next;
  };
  allocate_slots(from_, *source_, path.source);
  allocate_slots(to_, *sink_, path.sink);
  if (source_->overflows) source_->overflow = PinnedBlock(source_->shared - source_->ring);
  transport_.source_device = path.source.device;
}

Pipeline::~Pipeline() {
  abandon();
  if (end_) gpu::release_on(writing_end().caller.device, [&] { end_.synchronize(); });
  release(from_, *source_, true);
  release(to_, *sink_, true);
}

u64 Pipeline::held_bytes(Device device) { return device.is_cuda() ? held_on(device).load() : 0; }

// By the time that another thread ends a transfer, the caller's stream may be capturing a graph.
void Pipeline::release(Endpoint& end, Stage& stage, bool has_ended) {
  for (gpu::Memory& memory : stage.memory) {
    gpu::Free& free = memory.get_deleter();
    if (memory && !free.allocator && has_ended && is_started_ && path_.mode != Mode::kBlocking)
      free.stream = utility_stream(free.device).stream;
  }
  stage.memory.clear();
  if (end.held_bytes_ > 0) held_on(end.caller.device) -= std::exchange(end.held_bytes_, 0);
}

Endpoint& Pipeline::writing_end() { return to_.caller.device.is_cuda() ? to_ : from_; }

void Pipeline::start() {
  const bool forks = path_.is_queued() || source_->segments > 1 || transport_.overlaps();
  for (const auto& [end, stage] :
       {std::pair<Endpoint*, Stage*>{&from_, source_.get()}, {&to_, sink_.get()}}) {
    if (!end->caller.device.is_cuda()) continue;
    if (forks || sample_) end->start_ = StreamEvent(end->caller, sample_.has_value());
    if (forks) end->fork(end == &to_, source_->segments);
    if (path_.mode == Mode::kBlocking) continue;
    for (const gpu::Memory& memory : stage->memory) end->held_bytes_ += memory.get_deleter().bytes;
    held_on(end->caller.device) += end->held_bytes_;
  }
  to_.copies_in_line_ = path_.mode == Mode::kBlocking && path_.route == Route::kFromHost;
  const bool holds_caller = source_->reads_callers_memory && path_.mode != Mode::kBackground;
  from_.kernels_in_line_ = holds_caller && source_->segments == 1 && source_->turn(0);
  is_started_ = true;
  if (path_.route == Route::kPeer) follow(to_.copies(), from_.caller);
  if (sample_) {
    pinned_at_start_ = pinned_memory().reserved;
    timed_start_ = writing_end().start_;
    if (from_.start_ && to_.start_) {
      from_.start_.precede(to_.copies());
      timed_start_ = StreamEvent(to_.copies(), true);
    }
  }

  const bool defers = path_.is_queued() && sink_->allocates;
  if (defers && !source_->reads_callers_memory) return;
  for (StreamEvent next = advance(defers ? Send::kNever : Send::kAtOnce);
       produced_ < source_->segments;) {
    next.synchronize();
    next = advance(Send::kOnceProduced);
  }
  if (path_.mode == Mode::kBlocking || !holds_caller) return;
  if (source_->turn(0)) {
    from_.join_kernels(from_.caller);
    if (path_.mode == Mode::kQueued) bridge_from_previous();
  } else if (from_.caller.device.is_cuda()) {
    follow(from_.caller, transport_.reader);
  }
}

void Pipeline::bridge_from_previous() {
  Endpoint::StreamSet& set = *from_.streams_;
  const std::lock_guard lock(set.mutex);
  const StreamEvent start = std::exchange(set.last_start, from_.start_);
  const StreamEvent read = std::exchange(set.last_read, events_[0].filled);
  const Bridge& bridge = set.bridge ? *set.bridge : set.bridge.emplace();
  if (!meets_stalls(path_.source.device, path_.sink.device) || read.has_passed()) return;
  const DeviceStream aside{from_.caller.device, *set.streams.back()};
  start.precede(aside);
  bridge.launch(aside.stream);
}

StreamEvent Pipeline::advance(Send when) {
  // Whether a segment can be sent before the host has seen its kernels end.
  const bool may_send_early =
      (when == Send::kAtOnce && source_->knows_lengths) ||
      (when == Send::kEvenByEstimate && (source_->knows_lengths || source_->can_estimate));
  while (sent_ < source_->segments && !is_sealed_) {
    const StreamEvent& filled = events_[sent_ % events_.size()].filled;
    const bool may_produce = produced_ < lesser(sent_ + source_->slots, source_->segments);
    // Kernels are launched some segments ahead, since each must run before its copy can start.
    const bool must_produce = may_produce && produced_ < sent_ + kLaunchesAhead;
    if (!must_produce && when != Send::kNever) {
      const bool is_produced = (!may_send_early || !source_->knows_lengths) && filled.has_passed();
      if (is_produced || may_send_early) {
        send(sent_, is_produced);
        continue;
      }
    }
    if (!may_produce) return filled;
    produce(produced_++);
  }
  if (!is_sealed_) seal();
  return end_;
}

void Pipeline::produce(u32 k) {
  const std::optional<u32> turn = source_->turn(k);
  if (!turn) return;
  SlotEvents& events = events_[k % events_.size()];
  const DeviceStream stream = from_.kernels(*turn);
  // A sink's kernel may read the slot's overflow area, which it does after the copy.
  (events.consumed ? events.consumed : events.emptied).precede(stream);
  const gpu::Scope scope(stream.device);
  source_->produce(k, from_.slots_[k % events_.size()], stream);
  events.filled = StreamEvent(stream);
}

void Pipeline::send(u32 k, bool is_produced) {
  const std::size_t slot = k % events_.size();
  const bool is_reused = k + events_.size() < source_->segments;
  SlotEvents& events = events_[slot];
  transport_.writer = writing_end().copies();
  transport_.reader = path_.route == Route::kStaged ? from_.copies() : transport_.writer;
  const gpu::Scope scope(transport_.writer.device);
  if (!is_produced) events.filled.precede(transport_.reader);
  events.consumed.precede(transport_.writer);
  if (sample_) timed_copies_.emplace_back().first = StreamEvent(transport_.writer, true);
  const u64 carried_before = transport_.carried();
  sink_->receive(k, source_->contents(k, from_.slots_[slot], is_produced), to_.slots_[slot],
                 transport_);
  if (sample_) timed_copies_.back().second = StreamEvent(transport_.writer, true);
  if (is_reused) events.emptied = StreamEvent(transport_.reader);
  if (const std::optional<u32> turn = sink_->turn(k)) {
    const DeviceStream stream = to_.kernels(*turn);
    // A frame that is on this GPU already must not wait for other transfers' copies.
    if (transport_.carried() > carried_before) follow(stream, transport_.writer);
    sink_->consume(k, stream, to_);
    if (is_reused) events.consumed = StreamEvent(stream);
  }
  ++sent_;
}

void Pipeline::seal() {
  const auto turn = source_->segments > 0 ? sink_->turn(source_->segments - 1) : std::nullopt;
  const DeviceStream last = turn ? to_.kernels(*turn) : writing_end().copies();
  const gpu::Scope scope(last.device);
  to_.join_kernels(last);
  sink_->conclude(last);
  end_ = StreamEvent(last, sample_.has_value());
  is_sealed_ = true;
  if (const auto& set = writing_end().streams_; set && sample_) {
    const std::lock_guard lock(set->mutex);
    previous_end_ = std::exchange(set->last_timed_end, end_);
  }
}

// Only its own streams are waited for. The device may be running a kernel that waits for this
// thread.
void Pipeline::abandon() noexcept {
  if (std::exchange(is_sealed_, true) || !is_started_) return;
  gpu::release_on(writing_end().caller.device, [&] {
    const DeviceStream last = writing_end().copies();
    if (path_.route == Route::kStaged) follow(last, from_.copies());
    if (from_.kernels_in_line_)
      (events_[0].filled ? events_[0].filled : StreamEvent(from_.caller)).precede(last);
    from_.join_kernels(last);
    to_.join_kernels(last);
    end_ = StreamEvent(last);
  });
}

void Pipeline::precede(const DeviceStream& stream) {
  end_.precede(stream);
  if (stream == to_.caller) release(to_, *sink_, false);
}

void Pipeline::finish() {
  const StreamEvent end = std::exchange(end_, {});
  source_->finish();
  sink_->finish();
  // A transfer that had to grow the pinned pool says nothing about the next one.
  if (!sample_ || pinned_memory().reserved != pinned_at_start_) return;
  double busy = 0;
  for (const auto& [before, after] : timed_copies_) busy += after.seconds_since(before);
  double service = end.seconds_since(timed_start_);
  if (previous_end_ && previous_end_.has_passed())
    service = std::min(service, end.seconds_since(previous_end_));
  observe_time(*sample_, transport_.carried(), busy, service);
}

void require_live(Device device, Stream stream) {
  const gpu::Scope scope(device);
  if (device.is_cuda() && gpu::is_capturing(stream)) {
    throw Error(
        "encode, decode and move cannot be captured in a CUDA graph; use encode_into and "
        "decode_into");
  }
}

}  // namespace widelane
