#include "store/writer.hpp"

#include <utility>

#include "core/interrupt.hpp"

namespace widelane::storage {
namespace {

constexpr std::size_t kMostTasksBeforeATouch = 1024;

}  // namespace

bool write_chunk(Tier& tier, const std::string& name, const ChunkPtr& chunk, Counters& counters) {
  return counters.attempt(name, "write", [&] {
    if (tier.put(chunk) == Tier::Put::kStored && !chunk->label().id().is_note())
      counters.add(Counter::kWrittenBytes, name, chunk->size());
  });
}

Writer::Writer(Tier& tier, std::string name, Counters& counters)
    : tier_(tier), name_(std::move(name)), counters_(counters), thread_([this] { serve(); }) {}

Writer::~Writer() {
  {
    const std::scoped_lock lock(mutex_);
    is_closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void Writer::put(ChunkPtr chunk, std::shared_ptr<const void> reservation) {
  push({std::move(chunk), std::move(reservation)});
}

void Writer::touch(std::vector<Name> names, bool is_reuse) {
  if (!names.empty()) push({.touched = std::move(names), .is_reuse = is_reuse});
}

void Writer::sync() { push({.is_sync = true}); }

void Writer::push(Task task) {
  const std::scoped_lock lock(mutex_);
  if (task.chunk && !waiting_.emplace(task.chunk->label().id(), task.chunk).second) return;
  if (!task.touched.empty() && tasks_.size() > kMostTasksBeforeATouch) return;
  tasks_.push_back(std::move(task));
  changed_.notify_all();
}

bool Writer::drain(double until) {
  std::unique_lock lock(mutex_);
  const u64 goal = finished_ + tasks_.size();
  wait_interruptibly(changed_, lock, [&] { return finished_ >= goal || now() >= until; });
  return finished_ >= goal;
}

std::size_t Writer::drop(const std::function<bool(const Task&)>& is_unwanted) {
  const std::scoped_lock lock(mutex_);
  std::size_t chunks = 0;
  for (Task& task : tasks_) {
    if (!is_unwanted(task)) continue;
    if (task.chunk) chunks += waiting_.erase(task.chunk->label().id());
    // The front task may be running, so it is only flagged. Any other becomes an empty task and
    // stays in the queue, because drain() counts tasks.
    if (&task == &tasks_.front()) {
      is_withdrawn_ = true;
    } else {
      task = {};
    }
  }
  return chunks;
}

void Writer::withdraw(const std::function<bool(const Chunk&)>& is_unwanted) {
  drop([&](const Task& task) { return task.chunk && is_unwanted(*task.chunk); });
}

void Writer::await_withdrawn() {
  std::unique_lock lock(mutex_);
  wait_interruptibly(changed_, lock, [&] { return !is_withdrawn_; });
}

void Writer::abandon() {
  const std::size_t chunks = drop([](const Task&) { return true; });
  if (chunks == 0) return;
  has_failed_ = true;
  counters_.fault(name_, "write",
                  "it was interrupted with " + std::to_string(chunks) + " chunks to go");
}

bool Writer::has_chunks() const {
  const std::scoped_lock lock(mutex_);
  return !waiting_.empty();
}

ChunkPtr Writer::waiting(Id id) const {
  const std::scoped_lock lock(mutex_);
  const auto found = waiting_.find(id);
  return found == waiting_.end() ? nullptr : found->second;
}

void Writer::serve() {
  for (std::unique_lock lock(mutex_);;) {
    changed_.wait(lock, [&] { return is_closing_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    const Task& task = tasks_.front();
    lock.unlock();
    const bool has_worked = execute(task);
    lock.lock();
    if (!has_worked) has_failed_ = true;
    // drop() has already removed a withdrawn chunk from `waiting_`, and an entry there now would
    // belong to a later put of the same chunk.
    if (!is_withdrawn_.exchange(false) && task.chunk) waiting_.erase(task.chunk->label().id());
    tasks_.pop_front();
    ++finished_;
    changed_.notify_all();
  }
}

bool Writer::execute(const Task& task) {
  if (is_withdrawn_) return true;
  const InterruptScope scope([this] {
    if (is_withdrawn_) throw_interrupted();
  });
  try {
    if (task.is_sync) return counters_.attempt(name_, "sync", [&] { tier_.sync(); });
    if (task.chunk) return write_chunk(tier_, name_, task.chunk, counters_);
    if (!task.touched.empty())
      counters_.attempt(name_, "touch", [&] { tier_.touch(task.touched, task.is_reuse); });
    return true;
  } catch (const Interrupted&) {
    return true;
  }
}

std::shared_ptr<const void> WriteBudget::reserve(u64 bytes, bool waits) {
  std::unique_lock lock(mutex_);
  const auto has_room = [&] { return held_ == 0 || held_ + bytes <= cap_; };
  if (!waits && !has_room()) return nullptr;
  wait_interruptibly(freed_, lock, has_room);
  held_ += bytes;
  lock.unlock();
  return {this, [this, bytes](const void*) {
            const std::scoped_lock again(mutex_);
            held_ -= bytes;
            freed_.notify_all();
          }};
}

}  // namespace widelane::storage
