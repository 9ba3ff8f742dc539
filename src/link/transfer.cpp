#include "link/transfer.hpp"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <thread>

#include "core/clock.hpp"
#include "core/inside.hpp"
#include "link/variables.hpp"

namespace widelane {
namespace {

using Send = Pipeline::Send;

// Each holds a ring in pinned memory.
constexpr std::ptrdiff_t kMostMovesUnderWay = 64;

bool is_between_gpus(const Transfer::State& state) {
  return state.source.is_cuda() && state.target.is_cuda();
}

bool has_queued_everything(const Transfer::State& state) {
  return state.afterwards.empty() && std::ranges::all_of(state.pipelines, &Pipeline::is_sealed);
}

std::atomic<std::size_t> chosen_staging_limit;

/// The transfers that are under way, and the thread that drives them.
class Progress {
 public:
  static Progress& get() {
    static auto& progress = *new Progress;  // Handles may outlast static objects.
    return progress;
  }

  void add(StatePtr state) {
    const std::lock_guard lock(mutex);
    if (!thread_.joinable() && !is_exiting_) {
      // This runs before CUDA's own handler, which was registered earlier.
      if (std::atexit([] { get().stop(); }) != 0)
        throw Error("the process takes no more exit handlers");
      process_ = getpid();
      thread_ = std::thread([this] { run(); });
    }
    under_way_.push_back(std::move(state));
    wake_.notify_one();
  }

  template <class Matches>
  std::vector<StatePtr> under_way(Matches matches) {
    const std::lock_guard lock(mutex);
    std::vector<StatePtr> found;
    for (const StatePtr& state : under_way_) {
      if (!state->is_done && matches(*state)) found.push_back(state);
    }
    return found;
  }

  template <class Matches>
  bool await_oldest(Matches matches) {
    const std::vector<StatePtr> found = under_way(matches);
    if (!found.empty()) found.front()->await();
    return !found.empty();
  }

  std::mutex mutex;
  /// Detached transfers that may still fail, or have, each with a token that lives as long as its
  /// thread.
  std::vector<std::pair<StatePtr, std::weak_ptr<void>>> detached;

 private:
  // A forked child can still code on the CPU. It has neither the thread nor a use of the GPU.
  Progress() {
    pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); },
                   [] {
                     new std::vector(std::move(get().under_way_));  // Never freed.
                     get().mutex.unlock();
                   });
  }

  // It polls, because one thread cannot block on many events. It also keeps polling for a while
  // after the last transfer, since waking it would cost the next caller more than all its CUDA
  // calls. Frequent polls slow the other threads, so they thin out unless they find copies to
  // queue.
  void run() {
    constexpr double kLingerSeconds = 0.05;
    constexpr double kLeastPause = 40e-6, kMostPauseWithCopiesToQueue = 160e-6, kMostPause = 2e-3;
    for (double busy_at = now(), pause = kLeastPause;;
         std::this_thread::sleep_for(Seconds(pause))) {
      std::vector<StatePtr> states;
      {
        std::unique_lock lock(mutex);
        if (now() - busy_at > kLingerSeconds)
          wake_.wait(lock, [&] { return is_exiting_ || !under_way_.empty(); });
        if (is_exiting_) return;
        states = under_way_;  // So an ended transfer's frames are freed outside the lock.
        std::erase_if(under_way_, [](const StatePtr& state) { return state->is_done.load(); });
      }
      pause = std::min(2 * pause, kMostPause);
      for (const StatePtr& state : states) {
        busy_at = now();
        if (state->waiters > 0 || state->is_done) continue;
        gpu::dedicate_thread(state->source.is_cuda() ? state->source : state->target);
        const bool had_copies_to_queue = !state->is_sealed;
        if (const std::unique_lock own(state->mutex, std::try_to_lock); own)
          state->step(Send::kOnceProduced);
        if (had_copies_to_queue)
          pause = std::min(pause, state->is_sealed ? kLeastPause : kMostPauseWithCopiesToQueue);
      }
    }
  }

  void stop() {
    if (getpid() != process_) return;  // A forked child has no such thread.
    {
      const std::lock_guard lock(mutex);
      is_exiting_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }

  std::vector<StatePtr> under_way_;
  std::condition_variable wake_;
  std::thread thread_;
  pid_t process_ = 0;
  bool is_exiting_ = false;
  PinnedReclaimer reclaimer_{[this](std::size_t) { return await_oldest(is_between_gpus); }};
};

const std::shared_ptr<int>& token_of_this_thread() {
  thread_local const auto token = std::make_shared<int>();
  return token;
}

}  // namespace

Transfer::State::State(Mode how, Device from, Device to, const std::function<std::string()>& name)
    : mode(how), source(from), target(to) {
  if (auto range = gpu::trace(name)) owners.push_back(std::move(range));
}

void Transfer::State::add(std::unique_ptr<Pipeline> pipeline) {
  pipelines.emplace_back(std::move(pipeline))->start();
}

StreamEvent Transfer::State::step(Send when) {
  if (is_done) return {};
  try {
    StreamEvent awaited;
    for (const auto& pipeline : pipelines) {
      const StreamEvent next = pipeline->advance(when);
      if (!awaited && !(pipeline->is_sealed() && next.has_passed())) awaited = next;
    }
    is_sealed = has_queued_everything(*this);
    if (awaited) return awaited;
    if (!failure) {
      for (const auto& pipeline : pipelines) pipeline->finish();
      for (const auto& work : afterwards) work();
    }
  } catch (...) {
    // What is queued already must pass before its memory is freed. If that fails too, the device is
    // lost.
    if (!failure) {
      failure = std::current_exception();
      for (const auto& pipeline : pipelines) pipeline->abandon();
      return step(when);
    }
  }
  pipelines.clear();
  afterwards.clear();
  if (failure) frames.clear();
  std::vector<std::shared_ptr<const void>> dropped;
  const std::lock_guard lock(Progress::get().mutex);
  dropped.swap(owners);
  is_done = true;
  return {};
}

void Transfer::State::await() {
  if (host_work.valid()) return host_work.wait();
  ++waiters;
  for (StreamEvent next; !is_done;) {
    try {
      next.synchronize();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): step() meets it again, and keeps it.
    }
    const std::lock_guard lock(mutex);
    next = step(mode == Mode::kBlocking ? Send::kAtOnce : Send::kOnceProduced);
  }
  --waiters;
}

bool Transfer::done() const {
  if (state_->is_sealed && !state_->is_done) {
    const std::lock_guard lock(state_->mutex);
    state_->step(Send::kOnceProduced);
  }
  return state_->is_done;
}

void Transfer::wait() const {
  state_->await();
  state_->is_reported = true;
  if (state_->failure) std::rethrow_exception(state_->failure);
}

void Transfer::wait_on(Device device, Stream stream) const {
  require_live(device, stream);
  if (device.is_cuda() && !state_->host_work.valid()) {
    const std::lock_guard lock(state_->mutex);
    if (!state_->is_sealed) state_->step(Send::kEvenByEstimate);
    if (state_->is_sealed) {
      for (const auto& pipeline : state_->pipelines) pipeline->precede({device, stream});
      return;
    }
  }
  state_->await();
}

PagedFrames Transfer::result() const {
  wait();
  PagedFrames frames;
  for (const auto& frame : state_->frames) {
    if (frame) frames.push_back(*frame);
  }
  return frames;
}

Frame Transfer::frame(std::size_t index) const {
  wait();
  if (index < state_->frames.size()) {
    if (const auto& frame = state_->frames[index]; frame && std::holds_alternative<Frame>(*frame))
      return std::get<Frame>(*frame);
  }
  throw Error("the transfer's result has no Frame at index " + std::to_string(index));
}

void Transfer::keep(std::shared_ptr<const void> owner) const {
  const std::lock_guard lock(Progress::get().mutex);
  if (!state_->is_done) state_->owners.push_back(std::move(owner));
}

void Transfer::detach(ReportTo whom) const {
  const std::lock_guard lock(Progress::get().mutex);
  auto& detached = Progress::get().detached;
  std::erase_if(detached, [](const auto& each) {
    return each.first->is_done && (!each.first->failure || each.first->is_reported);
  });
  detached.emplace_back(state_, whom == ReportTo::kThisThread ? token_of_this_thread() : nullptr);
}

Transfer publish(const StatePtr& state) {
  if (state->mode == Mode::kBlocking) {
    const auto transfer = Inside::make<Transfer>(state);
    transfer.wait();
    return transfer;
  }
  if (state->pipelines.empty()) {
    state->await();  // Its failure is left to the handle.
    return Inside::make<Transfer>(state);
  }
  state->is_sealed = has_queued_everything(*state);
  Progress::get().add(state);
  // The progress thread forgets an ended transfer only at its next poll. The frames must not wait
  // for that, or a caller who has just dropped them could still find their memory taken.
  const auto drop_frames = [state](Transfer::State*) {
    if (state->is_done) state->frames.clear();
  };
  return Inside::make<Transfer>(StatePtr(state.get(), drop_frames));
}

void synchronize() {
  Progress& progress = Progress::get();
  for (const StatePtr& state : progress.under_way([](const auto&) { return true; })) state->await();
  const std::lock_guard lock(progress.mutex);
  for (const auto& [state, thread] : progress.detached) {
    const bool is_ours = thread.expired() || thread.lock() == token_of_this_thread();
    if (is_ours && state->is_done && state->failure && !state->is_reported.exchange(true))
      std::rethrow_exception(state->failure);
  }
}

bool wait_for_oldest(const Path& path) {
  const auto is_an_end = [&](Device device) {
    return device.is_cuda() && (device == path.source.device || device == path.sink.device);
  };
  return Progress::get().await_oldest([&](const Transfer::State& state) {
    return is_an_end(state.source) || is_an_end(state.target);
  });
}

void wait_for_staging(const Path& path, u64 bytes) {
  if (path.mode == Mode::kBlocking) return;
  for (const Device device : {path.source.device, path.sink.device}) {
    while (device.is_cuda() && Pipeline::held_bytes(device) + bytes > staging_limit(device) &&
           wait_for_oldest(path)) {
    }
  }
  if (!path.source.device.is_cuda() || !path.sink.device.is_cuda()) return;
  const std::vector<StatePtr> moves = Progress::get().under_way(is_between_gpus);
  if (std::ssize(moves) >= kMostMovesUnderWay) moves.front()->await();
}

std::size_t staging_limit(Device device) {
  if (!device.is_cuda()) throw Error("only a GPU has staging");
  if (const std::size_t chosen = chosen_staging_limit; chosen > 0) return chosen;
  static auto& defaults = *new std::vector<std::atomic<std::size_t>>(gpu_count());
  const gpu::Scope scope(device);
  auto& limit = defaults.at(device.index);
  if (limit == 0) limit = bytes_in_variable("WIDELANE_STAGING_LIMIT").value_or(0);
  if (limit == 0) limit = gpu::total_memory() / 8;
  return limit;
}

void set_staging_limit(std::size_t bytes) { chosen_staging_limit = bytes; }

}  // namespace widelane
