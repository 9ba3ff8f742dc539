#include "store/request_queue.hpp"

#include <algorithm>

#include "core/inside.hpp"
#include "core/interrupt.hpp"
#include "link/transfer.hpp"
#include "store/requests.hpp"

namespace widelane::storage {

struct RequestQueue::Request {
  u64 number = 0;
  std::vector<PagedPrefix> parts;
  Work work;
  StreamEvent start;
  StatePtr transfer;
  std::promise<void> end{};
};

RequestQueue::RequestQueue(const char* verb, std::size_t most_threads)
    : verb_(verb), most_threads_(most_threads) {}

RequestQueue::~RequestQueue() { close(); }

Transfer RequestQueue::push(std::vector<PagedPrefix> parts, Work work) {
  const auto stream_of = [](const PagedPrefix& part) {
    return DeviceStream{device_of(part.kv, part.state), part.kv.stream};
  };
  const DeviceStream caller = parts.empty() ? DeviceStream{} : stream_of(parts.front());
  for (const PagedPrefix& part : parts) {
    if (stream_of(part) != caller)
      throw Error(std::string("the parts of one ") + verb_ + " must share a device and a stream");
  }
  require_live(caller.device, caller.stream);
  const auto transfer = std::make_shared<Transfer::State>(
      Mode::kBackground, caller.device, caller.device, [&] { return std::string(verb_) + " KV"; });
  const StreamEvent start = caller.device.is_cuda() ? StreamEvent(caller) : StreamEvent();
  auto request =
      std::make_unique<Request>(Request{0, std::move(parts), std::move(work), start, transfer});
  transfer->host_work = request->end.get_future();

  const std::scoped_lock lock(mutex_);
  if (threads_.size() < std::min(unfinished_.size() + 1, most_threads_))
    threads_.emplace_back([this] { serve(); });
  request->number = next_number_++;
  unfinished_.insert(waiting_.emplace_back(std::move(request))->number);
  pushed_.notify_one();
  return Inside::make<Transfer>(transfer);
}

void RequestQueue::serve() {
  for (std::unique_lock lock(mutex_);;) {
    pushed_.wait(lock, [&] { return is_closing_ || !waiting_.empty(); });
    if (waiting_.empty()) return;
    const std::unique_ptr<Request> request = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();
    Transfer::State& transfer = *request->transfer;
    try {
      run(*request);
    } catch (const Interrupted&) {
      transfer.failure = std::make_exception_ptr(
          Error(std::string("the store has given up this ") + verb_ + ", as it was told to"));
    } catch (...) {
      transfer.failure = std::current_exception();
    }
    if (transfer.failure) has_failed_ = true;
    {
      const std::scoped_lock own(transfer.mutex);
      transfer.step(Pipeline::Send::kNever);
    }
    request->end.set_value();
    lock.lock();
    unfinished_.erase(request->number);
    ended_.notify_all();
  }
}

void RequestQueue::run(Request& request) const {
  const auto check = [&] {
    if (request.number < abandoned_before_) throw_interrupted();
  };
  check();
  const InterruptScope scope(check);
  const Device device = request.transfer->source;
  if (device.is_cuda()) gpu::dedicate_thread(device);
  // The host waits, since a stream that waited for a model's whole step could hold up others.
  request.start.synchronize();
  const auto stream = borrow_stream(device);
  for (PagedPrefix& part : request.parts) part.kv.stream = *stream;
  request.work(request.parts);
}

bool RequestQueue::empty() const {
  const std::scoped_lock lock(mutex_);
  return unfinished_.empty();
}

bool RequestQueue::drain(double until) {
  std::unique_lock lock(mutex_);
  const u64 goal = next_number_;
  wait_interruptibly(ended_, lock, [&] { return have_ended_before(goal) || now() >= until; });
  return have_ended_before(goal);
}

void RequestQueue::abandon() {
  std::unique_lock lock(mutex_);
  const u64 goal = abandoned_before_ = next_number_;
  ended_.wait(lock, [&] { return have_ended_before(goal); });
}

void RequestQueue::close() {
  {
    const std::scoped_lock lock(mutex_);
    is_closing_ = true;
  }
  pushed_.notify_all();
  for (std::thread& thread : std::exchange(threads_, {})) thread.join();
}

}  // namespace widelane::storage
