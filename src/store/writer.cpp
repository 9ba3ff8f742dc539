#include "store/writer.hpp"

#include <utility>

namespace widelane::storage {
namespace {

constexpr std::size_t kMostTasksBeforeATouch = 1024;

}  // namespace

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

void Writer::push(Task task) {
  const std::scoped_lock lock(mutex_);
  if (task.chunk ? !waiting_.emplace(task.chunk->label().id(), task.chunk).second
                 : tasks_.size() > kMostTasksBeforeATouch)
    return;
  tasks_.push_back(std::move(task));
  changed_.notify_all();
}

void Writer::drain() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this, goal = finished_ + tasks_.size()] { return finished_ >= goal; });
}

void Writer::withdraw(const std::function<bool(const Chunk&)>& is_unwanted) {
  std::unique_lock lock(mutex_);
  bool is_under_way = false;
  for (Task& task : tasks_) {
    if (!task.chunk || !is_unwanted(*task.chunk)) continue;
    // The thread may be reading the first task.
    if (&task == &tasks_.front()) {
      is_under_way = true;
      continue;
    }
    waiting_.erase(task.chunk->label().id());
    task = {};
  }
  if (is_under_way) changed_.wait(lock, [this, before = finished_] { return finished_ > before; });
}

bool Writer::flush() {
  drain();
  const bool had_failed = has_failed_.exchange(false);
  return counters_.attempt(name_, "sync", [&] { tier_.sync(); }) && !had_failed;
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
    const bool has_worked = carry_out(task);
    lock.lock();
    if (task.chunk) {
      if (!has_worked) has_failed_ = true;
      waiting_.erase(task.chunk->label().id());
    }
    tasks_.pop_front();
    ++finished_;
    changed_.notify_all();
  }
}

bool Writer::carry_out(const Task& task) {
  if (!task.chunk && task.touched.empty()) return true;
  if (!task.chunk)
    return counters_.attempt(name_, "touch", [&] { tier_.touch(task.touched, task.is_reuse); });
  return counters_.attempt(name_, "write", [&] {
    if (tier_.put(task.chunk) == Tier::Put::kStored && !task.chunk->label().id().is_note())
      counters_.add(Counter::kWrittenBytes, name_, task.chunk->size());
  });
}

std::shared_ptr<const void> Allowance::reserve(u64 bytes, bool waits) {
  std::unique_lock lock(mutex_);
  const auto has_room = [&] { return held_ == 0 || held_ + bytes <= cap_; };
  if (!waits && !has_room()) return nullptr;
  freed_.wait(lock, has_room);
  held_ += bytes;
  lock.unlock();
  return {this, [this, bytes](const void*) {
            const std::scoped_lock again(mutex_);
            held_ -= bytes;
            freed_.notify_all();
          }};
}

}  // namespace widelane::storage
