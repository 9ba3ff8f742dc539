// Blocks are cut from slabs, so that the tail that a shrunken frame gives back can hold the next
// one.
#include "link/pinned_pool.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string>

#include "core/gpu.hpp"
#include "core/portable.hpp"
#include "core/units.hpp"
#include "widelane/link.hpp"

namespace widelane {
namespace {

constexpr std::size_t kAlignment = 256;
constexpr std::size_t kLeastSlab = 16 << 20;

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
    return best_gap(bytes) != gaps_.end() || state_.reserved + bytes <= state_.limit;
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

  void trim_to(std::size_t bytes) {
    for (auto slab = slabs_.begin(); slab != slabs_.end() && state_.reserved > bytes;) {
      const auto gap = gaps_.find(slab->first);
      if (gap == gaps_.end() || gap->second != slab->second) {
        ++slab;
        continue;
      }
      gpu::free_pinned(slab->first);
      state_.reserved -= slab->second;
      gaps_.erase(gap);
      slab = slabs_.erase(slab);
    }
  }

  Ranges::iterator add_slab(std::size_t bytes) {
    if (bytes <= state_.limit) trim_to(state_.limit - bytes);
    if (state_.reserved + bytes > state_.limit) {
      throw Error("this needs " + format_bytes(bytes) + " of pinned memory, with " +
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
    if (data == nullptr)
      throw Error("the system refused to pin " + format_bytes(bytes) + " of memory");
    state_.reserved += size;
    slabs_.emplace(static_cast<std::byte*>(data), size);
    return gaps_.emplace(static_cast<std::byte*>(data), size).first;
  }

  std::mutex mutex_;
  Ranges slabs_, gaps_;
  PinnedMemory state_{.limit = default_limit()};
};

}  // namespace

PinnedBlock::PinnedBlock(std::size_t bytes) : size_(rounded(bytes)) {
  if (size_ > 0) data_ = Pool::get().take(size_);
}

void PinnedBlock::shrink(std::size_t bytes) noexcept {
  const std::size_t kept = rounded(bytes);
  if (kept >= size_) return;
  Pool::get().give(data_ + kept, size_ - kept);
  size_ = kept;
}

bool pinned_pool_holds(const std::byte* address) { return Pool::get().holds(address); }
bool pinned_pool_has_room(std::size_t bytes) { return Pool::get().has_room(rounded(bytes)); }
PinnedMemory pinned_memory() { return Pool::get().state(); }
void set_pinned_limit(std::size_t bytes) { Pool::get().set_limit(bytes); }

}  // namespace widelane
