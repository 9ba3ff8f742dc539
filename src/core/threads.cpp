#include "core/threads.hpp"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <charconv>
#include <condition_variable>
#include <cstdlib>
#include <list>
#include <mutex>
#include <string>
#include <system_error>
#include <thread>

#include "core/clock.hpp"
#include "widelane/codec.hpp"

namespace widelane {
namespace {

constexpr int kMaxThreads = 1024;
constexpr std::size_t kBytesForAThread = 64 << 10;

struct Loop {
  const std::function<void(std::size_t)>& task;
  std::size_t count;
  std::size_t wanted;       // Workers that may still join. Guarded by the pool's mutex.
  std::size_t working = 0;  // Workers that are inside work(). Guarded by the same mutex.
  std::atomic<std::size_t> next{0}, done{0};

  void work() {
    std::fenv_t callers;
    std::fegetenv(&callers);
    std::fesetenv(FE_DFL_ENV);
    std::size_t own = 0;
    for (std::size_t i = next++; i < count; i = next++, ++own) task(i);
    done += own;
    std::fesetenv(&callers);
  }

  // Waits for the other threads to do the tasks, for at most `seconds`. It yields instead of
  // sleeping, because an idle core may lose its caches.
  void watch(double seconds) const {
    for (const double end = now() + seconds; done < count && now() < end;)
      std::this_thread::yield();
  }
};

// The pool is never destroyed, so that no thread has to be joined while the process exits.
class Pool {
 public:
  static Pool& get() {
    static Pool* pool = [] {
      // A forked child has none of the workers, and perhaps a locked mutex.
      pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
      return new Pool;
    }();
    return *pool;
  }

  void run(Loop& loop, double rest) {
    std::unique_lock lock(mutex_);
    try {
      for (; workers_ < loop.wanted; ++workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      loop.wanted = workers_;  // The system allows no more threads.
    }
    if (loop.wanted > 0) open_.push_back(&loop);
    for (std::size_t i = 0; i < loop.wanted; ++i) opened_.notify_one();
    lock.unlock();
    if (rest > 0) loop.watch(rest);
    loop.work();
    lock.lock();
    open_.remove(&loop);
    left_.wait(lock, [&] { return loop.working == 0; });
  }

 private:
  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      opened_.wait(lock, [&] { return !open_.empty(); });
      Loop& loop = *open_.front();
      if (--loop.wanted == 0) open_.pop_front();
      ++loop.working;
      lock.unlock();
      loop.work();
      lock.lock();
      if (--loop.working == 0) left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable opened_, left_;
  std::list<Loop*> open_;
  std::size_t workers_ = 0;
};

int default_threads() {
  if (const char* text = std::getenv("WIDELANE_THREADS"); text != nullptr && *text != '\0') {
    const std::string_view digits(text);
    int count = 0;
    const auto parsed = std::from_chars(digits.begin(), digits.end(), count);
    if (parsed.ptr != digits.end() || count < 1 || count > kMaxThreads) {
      throw Error("WIDELANE_THREADS is '" + std::string(digits) + "'; it must be 1 to 1024");
    }
    return count;
  }
  cpu_set_t allowed;
  const bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  return std::clamp(
      known ? CPU_COUNT(&allowed) : static_cast<int>(std::thread::hardware_concurrency()), 1,
      kMaxThreads);
}

void run(const std::function<void(std::size_t)>& task, std::size_t count, std::size_t threads,
         double rest) {
  Loop loop{task, count, threads > 0 ? threads - 1 : 0};
  if (loop.wanted == 0) {
    loop.work();
  } else {
    Pool::get().run(loop, rest);
  }
}

std::atomic<int> chosen_threads{0};

}  // namespace

int cpu_threads() {
  if (const int chosen = chosen_threads; chosen > 0) return chosen;
  static const int count = default_threads();
  return count;
}

void set_cpu_threads(int count) {
  if (count < 1 || count > kMaxThreads) {
    throw Error("the number of threads must be 1 to 1024, not " + std::to_string(count));
  }
  chosen_threads = count;
}

void parallel_for(std::size_t count, std::size_t bytes,
                  const std::function<void(std::size_t)>& task, double rest) {
  const std::size_t threads =
      std::min({count, bytes / kBytesForAThread, static_cast<std::size_t>(cpu_threads())});
  run(task, count, threads, rest);
}

void on_threads(std::size_t count, const std::function<void(std::size_t)>& task) {
  run(task, count, count, 0);
}

}  // namespace widelane
