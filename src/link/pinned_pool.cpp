// Blocks are cut from slabs, so that the tail that a shrunken frame gives back can hold the next
// one.
#include "link/pinned_pool.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "core/gpu.hpp"
#include "core/portable.hpp"
#include "core/units.hpp"
#include "widelane/link.hpp"

namespace widelane {
namespace {

constexpr std::size_t kAlignment = 256;
constexpr std::size_t kLeastSlab = 16 << 20;
// Caches leave this much to transfers, or half of a smaller pool.
constexpr std::size_t kHeadroom = std::size_t{2} << 30;

std::size_t rounded(std::size_t bytes) { return ceil_div(bytes, kAlignment) * kAlignment; }

std::size_t default_limit() {
  const char* text = std::getenv("WIDELANE_PINNED_LIMIT");
  if (text == nullptr || *text == '\0') {
    return static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE) / 2;
  }
  try {
    return parse_bytes(text);
  } catch (const Error& error) {
    throw Error(std::string("WIDELANE_PINNED_LIMIT: ") + error.what());
  }
}

class Pool {
 public:
  // Never destroyed: frames may outlive every static object.
  static Pool& get() {
    static Pool& pool = *new Pool;
    return pool;
  }

  std::byte* take(std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    auto gap = best_gap(bytes);
    if (gap == gaps_.end()) gap = add_slab(bytes);
    const auto [data, size] = *gap;
    if (size > bytes) gaps_.emplace(data + bytes, size - bytes);
    gaps_.erase(gap);
    state_.in_use += bytes;
    return data;
  }

  void give(std::byte* data, std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    state_.in_use -= bytes;
    const auto gap = gaps_.emplace(data, bytes).first;
    join_next(gap);
    if (gap != gaps_.begin()) join_next(std::prev(gap));
    trim_to(state_.limit);
  }

  bool has_room(std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    if (best_gap(bytes) != gaps_.end()) return true;
    // add_slab() frees the idle slabs if it needs their room.
    std::size_t busy = 0;
    for (const auto& [data, size] : slabs_) busy += is_idle(data, size) ? 0 : size;
    return busy + bytes <= state_.limit;
  }

  bool can_spare(std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    const std::size_t most = std::min(state_.limit, refused_at_);
    return state_.in_use + bytes <= most - std::min(most / 2, kHeadroom);
  }

  bool holds(const std::byte* address) {
    const std::lock_guard lock(mutex_);
    const auto next = slabs_.upper_bound(address);
    return next != slabs_.begin() && address < std::prev(next)->first + std::prev(next)->second;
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

  [[nodiscard]] bool is_idle(const std::byte* slab, std::size_t size) const {
    const auto gap = gaps_.find(slab);
    return gap != gaps_.end() && gap->second == size;
  }

  void trim_to(std::size_t bytes) {
    for (auto slab = slabs_.begin(); slab != slabs_.end() && state_.reserved > bytes;) {
      if (!is_idle(slab->first, slab->second)) {
        ++slab;
        continue;
      }
      gpu::free_pinned(slab->first);
      state_.reserved -= slab->second;
      gaps_.erase(slab->first);
      slab = slabs_.erase(slab);
    }
  }

  Ranges::iterator add_slab(std::size_t bytes) {
    if (bytes <= state_.limit) trim_to(state_.limit - bytes);
    if (state_.reserved + bytes > state_.limit) {
      throw OutOfPinnedMemory("this needs " + format_bytes(bytes) + " of pinned memory, with " +
                              format_bytes(state_.in_use) + " in use under a limit of " +
                              format_bytes(state_.limit) +
                              "; release some frames, or raise WIDELANE_PINNED_LIMIT");
    }
    const std::size_t wanted = std::max({bytes, kLeastSlab, std::min(state_.in_use, 8 * bytes)});
    std::size_t size = std::min(wanted, state_.limit - state_.reserved) / kAlignment * kAlignment;
    void* data = gpu::allocate_pinned(size);
    if (data == nullptr) {
      trim_to(0);
      size = bytes;
      data = gpu::allocate_pinned(size);
    }
    if (data == nullptr) {
      refused_at_ = state_.reserved + bytes;
      throw OutOfPinnedMemory("the system refused to pin " + format_bytes(bytes) + " of memory");
    }
    state_.reserved += size;
    if (state_.reserved >= refused_at_) refused_at_ = SIZE_MAX;
    slabs_.emplace(static_cast<std::byte*>(data), size);
    return gaps_.emplace(static_cast<std::byte*>(data), size).first;
  }

  std::mutex mutex_;
  Ranges slabs_, gaps_;
  PinnedMemory state_{.limit = default_limit()};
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

}  // namespace

PinnedBlock::PinnedBlock(std::size_t bytes) : size_(rounded(bytes)) {
  while (size_ > 0 && data_ == nullptr) {
    try {
      data_ = Pool::get().take(size_);
    } catch (const OutOfPinnedMemory&) {
      if (size_ > pinned_memory().limit || !Reclaimers::get().reclaim(size_)) throw;
    }
  }
}

void PinnedBlock::shrink(std::size_t bytes) noexcept {
  const std::size_t kept = rounded(bytes);
  if (kept >= size_) return;
  Pool::get().give(data_ + kept, size_ - kept);
  size_ = kept;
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
bool pinned_pool_has_room(std::size_t bytes) { return Pool::get().has_room(rounded(bytes)); }
bool pinned_pool_can_spare(std::size_t bytes) { return Pool::get().can_spare(bytes); }
PinnedMemory pinned_memory() { return Pool::get().state(); }
void set_pinned_limit(std::size_t bytes) { Pool::get().set_limit(bytes); }

}  // namespace widelane
