// Blocks are cut from slabs, so that the tail that a shrunken frame gives back can hold the next
// one.
#include "link/pinned_pool.hpp"

#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "core/gpu.hpp"
#include "core/portable.hpp"
#include "core/units.hpp"
#include "link/variables.hpp"
#include "widelane/codec.hpp"

namespace widelane {
namespace {

constexpr std::size_t kAlignment = 256;
// Pinning holds up every thread's launches for about 50 us a MiB, so the pool grows in short steps.
constexpr std::size_t kMostGrowth = 128 << 20;
// Caches leave this much to transfers, or half of a smaller pool.
constexpr std::size_t kHeadroom = std::size_t{2} << 30;

std::size_t rounded(std::size_t bytes) { return ceil_div(bytes, kAlignment) * kAlignment; }

// The caller waits for gigabytes, so several threads take their page faults.
std::size_t threads_to_pin(std::size_t bytes) {
  return std::clamp<std::size_t>(bytes >> 21, 1, std::min(cpu_threads(), 8));
}

class Pool {
 public:
  // Both are never destroyed, as frames may outlive every static object.
  static Pool& get() {
    static Pool& pool = *new Pool(bytes_in_variable("WIDELANE_PINNED_LIMIT")
                                      .value_or(static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) *
                                                sysconf(_SC_PAGESIZE) / 2),
                                  16 << 20);
    return pool;
  }
  static Pool& of_mailboxes() {
    static Pool& pool = *new Pool(SIZE_MAX / 2, 256 << 10);
    return pool;
  }

  std::byte* take(std::size_t bytes) {
    std::unique_lock lock(mutex_);
    // Another thread's new slab may have room for this block too.
    grown_.wait(lock, [&] { return !is_growing_ || best_gap(bytes) != gaps_.end(); });
    auto gap = best_gap(bytes);
    // After the cap has been lowered, a slab that is still in use may have gaps beyond it.
    if (gap == gaps_.end() || state_.in_use + bytes > state_.limit)
      gap = add_slab(bytes, slab_bytes_for(bytes), bytes > kMostGrowth ? threads_to_pin(bytes) : 1,
                     lock);
    const auto [data, size] = *gap;
    if (size > bytes) gaps_.emplace(data + bytes, size - bytes);
    gaps_.erase(gap);
    state_.in_use += bytes;
    return data;
  }

  /// Takes a new slab of exactly this size, which give_slab() unpins.
  std::byte* take_slab(std::size_t bytes) {
    std::unique_lock lock(mutex_);
    grown_.wait(lock, [&] { return !is_growing_; });
    const auto gap = add_slab(bytes, bytes, threads_to_pin(bytes), lock);
    std::byte* data = gap->first;
    gaps_.erase(gap);
    state_.in_use += bytes;
    return data;
  }

  void give_slab(std::byte* data, std::size_t bytes) {
    std::unique_lock lock(mutex_);
    state_.in_use -= bytes;
    state_.reserved -= bytes;
    const auto slab = slabs_.extract(data);
    lock.unlock();
  }

  void give(std::byte* data, std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    state_.in_use -= bytes;
    const auto gap = gaps_.emplace(data, bytes).first;
    join_next(gap);
    if (gap != gaps_.begin()) join_next(std::prev(gap));
    trim_to(state_.limit);
  }

  bool can_spare(std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    const std::size_t most = std::min(state_.limit, refused_at_);
    return state_.in_use + bytes <= most - std::min(most / 2, kHeadroom);
  }

  bool holds(const std::byte* address) {
    const std::lock_guard lock(mutex_);
    const auto next = slabs_.upper_bound(address);
    return next != slabs_.begin() &&
           address < std::prev(next)->first + std::prev(next)->second.size;
  }

  PinnedMemory state() {
    const std::lock_guard lock(mutex_);
    return state_;
  }

  void set_limit(std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    state_.limit = bytes;
    trim_to(bytes);
  }

 private:
  using Ranges = std::map<std::byte*, std::size_t, std::less<>>;
  struct Slab {
    std::shared_ptr<std::byte> memory;
    std::size_t size;
  };

  Pool(std::size_t limit, std::size_t least_slab)
      : least_slab_(least_slab), state_{.limit = limit} {}

  Ranges::iterator best_gap(std::size_t bytes) {
    auto best = gaps_.end();
    for (auto gap = gaps_.begin(); gap != gaps_.end(); ++gap) {
      if (gap->second >= bytes && (best == gaps_.end() || gap->second < best->second)) best = gap;
    }
    return best;
  }

  // One copy cannot span two slabs, even if they touch.
  void join_next(Ranges::iterator gap) {
    const auto next = std::next(gap);
    if (next == gaps_.end() || gap->first + gap->second != next->first ||
        slabs_.contains(next->first))
      return;
    gap->second += next->second;
    gaps_.erase(next);
  }

  void trim_to(std::size_t bytes) {
    for (auto slab = slabs_.begin(); slab != slabs_.end() && state_.reserved > bytes;) {
      const auto gap = gaps_.find(slab->first);
      if (gap == gaps_.end() || gap->second != slab->second.size) {
        ++slab;
        continue;
      }
      state_.reserved -= gap->second;
      gaps_.erase(gap);
      slab = slabs_.erase(slab);
    }
  }

  // The lock is open meanwhile, so that other threads can take and return blocks.
  std::shared_ptr<std::byte> pin(std::size_t bytes, std::size_t threads,
                                 std::unique_lock<std::mutex>& lock) {
    is_growing_ = true;
    const std::shared_ptr<void> relock(this, [&](void*) {
      lock.lock();
      is_growing_ = false;
      grown_.notify_all();
    });
    lock.unlock();
    return gpu::allocate_pinned_gently(bytes, threads);
  }

  // A whole number of such blocks, each with a margin, since the next ones will be much alike.
  [[nodiscard]] std::size_t slab_bytes_for(std::size_t bytes) const {
    const std::size_t count =
        std::clamp<std::size_t>(std::min(state_.in_use, kMostGrowth) / bytes, 1, 8);
    return std::max(least_slab_, rounded(count * (bytes + std::min(bytes, kMostGrowth) / 32)));
  }

  // The slab has `wanted` bytes if it can, and at least `bytes`.
  Ranges::iterator add_slab(std::size_t bytes, std::size_t wanted, std::size_t threads,
                            std::unique_lock<std::mutex>& lock) {
    if (bytes <= state_.limit) trim_to(state_.limit - bytes);
    if (state_.reserved + bytes > state_.limit) {
      throw OutOfPinnedMemory("this needs " + format_bytes(bytes) + " of pinned memory, with " +
                              format_bytes(state_.in_use) + " in use under a limit of " +
                              format_bytes(state_.limit) +
                              "; release some frames, or raise WIDELANE_PINNED_LIMIT");
    }
    std::size_t size = std::min(wanted, state_.limit - state_.reserved) / kAlignment * kAlignment;
    std::shared_ptr<std::byte> data = pin(size, threads, lock);
    if (data == nullptr) {
      trim_to(0);
      size = bytes;
      data = pin(size, threads, lock);
    }
    if (data == nullptr) {
      refused_at_ = state_.reserved + bytes;
      throw OutOfPinnedMemory("the system refused to pin " + format_bytes(bytes) + " of memory");
    }
    state_.reserved += size;
    if (state_.reserved >= refused_at_) refused_at_ = SIZE_MAX;
    slabs_.emplace(data.get(), Slab{data, size});
    return gaps_.emplace(data.get(), size).first;
  }

  std::size_t least_slab_;
  std::mutex mutex_;
  std::condition_variable grown_;
  bool is_growing_ = false;
  std::map<std::byte*, Slab, std::less<>> slabs_;
  Ranges gaps_;
  PinnedMemory state_;
  /// The total that the system last refused to pin. Under WSL2, that can be far below the cap.
  std::size_t refused_at_ = SIZE_MAX;
};

struct Reclaimers {
  // Never destroyed, like the pool.
  static Reclaimers& get() {
    static Reclaimers& reclaimers = *new Reclaimers;
    return reclaimers;
  }

  bool reclaim(std::size_t bytes) {
    const std::lock_guard lock(mutex);
    return std::ranges::any_of(all, [&](const auto* each) { return (*each)(bytes); });
  }

  std::mutex mutex;
  std::vector<const PinnedReclaimer::Reclaim*> all;
};

std::byte* take_or_reclaim(std::byte* (Pool::*take)(std::size_t), std::size_t bytes) {
  for (;;) {
    try {
      return (Pool::get().*take)(bytes);
    } catch (const OutOfPinnedMemory&) {
      if (bytes > pinned_memory().limit || !Reclaimers::get().reclaim(bytes)) throw;
    }
  }
}

}  // namespace

PinnedBlock::PinnedBlock(std::size_t bytes) : size_(rounded(bytes)) {
  if (size_ > 0) data_ = take_or_reclaim(&Pool::take, size_);
}

void PinnedBlock::shrink(std::size_t bytes) noexcept {
  const std::size_t kept = rounded(bytes);
  if (kept >= size_) return;
  Pool::get().give(data_ + kept, size_ - kept);
  size_ = kept;
}

std::shared_ptr<std::byte> pinned_mailbox(std::size_t bytes) {
  const std::size_t size = rounded(greater<std::size_t>(bytes, 1));
  std::byte* data = Pool::of_mailboxes().take(size);
  std::memset(data, 0, bytes);
  return {data, [size](std::byte* used) { Pool::of_mailboxes().give(used, size); }};
}

PinnedReclaimer::PinnedReclaimer(Reclaim reclaim) : reclaim_(std::move(reclaim)) {
  const std::lock_guard lock(Reclaimers::get().mutex);
  Reclaimers::get().all.push_back(&reclaim_);
}

PinnedReclaimer::~PinnedReclaimer() {
  const std::lock_guard lock(Reclaimers::get().mutex);
  std::erase(Reclaimers::get().all, &reclaim_);
}

bool pinned_pool_holds(const std::byte* address) { return Pool::get().holds(address); }
bool pinned_pool_can_spare(std::size_t bytes) { return Pool::get().can_spare(bytes); }
PinnedMemory pinned_memory() { return Pool::get().state(); }
void set_pinned_limit(std::size_t bytes) { Pool::get().set_limit(bytes); }

std::shared_ptr<std::byte> allocate_pinned(std::size_t bytes, Device device) {
  if (!device.is_cuda()) throw Error("pinning memory needs a GPU");
  if (bytes > SIZE_MAX / 2) throw OutOfPinnedMemory("cannot pin " + format_bytes(bytes));
  const gpu::Scope scope(device);
  const std::size_t size = rounded(greater<std::size_t>(bytes, 1));
  return {take_or_reclaim(&Pool::take_slab, size), [size, device](std::byte* data) {
            gpu::drain(device);
            Pool::get().give_slab(data, size);
          }};
}

void reserve_pinned(std::size_t bytes, Device device) {
  if (!device.is_cuda()) throw Error("pinning memory needs a GPU");
  const gpu::Scope scope(device);
  const PinnedBlock returned_at_once(bytes);
  static_cast<void>(pinned_mailbox(1));
}

}  // namespace widelane
