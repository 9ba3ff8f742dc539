#include "core/host_memory.hpp"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <list>
#include <mutex>

namespace widelane {
namespace {

constexpr std::size_t kLeastKept = 1 << 20;
constexpr std::size_t kMostIdleBytes = 256 << 20;
constexpr std::size_t kMostIdleBlocks = 12;

class BlockPool {
 public:
  /// The pool is never destroyed, because a block may be returned while the process exits.
  static BlockPool& get() {
    static BlockPool* const kPool = [] {
      const auto unlock = [] { get().mutex_.unlock(); };
      pthread_atfork([] { get().mutex_.lock(); }, unlock, unlock);
      return new BlockPool;
    }();
    return *kPool;
  }

  struct Block {
    std::byte* data;
    std::size_t size;
  };

  Block take(std::size_t bytes) {
    {
      const std::scoped_lock lock(mutex_);
      const auto found = std::ranges::find_if(idle_, [&](const Block& block) {
        return block.size >= bytes && block.size <= bytes + bytes / 8;
      });
      if (found != idle_.end()) {
        const Block block = *found;
        idle_.erase(found);
        idle_bytes_ -= block.size;
        return block;
      }
    }
    // Some headroom lets the block be reused for a request that is slightly larger.
    const std::size_t size = bytes + bytes / 32;
    void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) throw std::bad_alloc();
    madvise(data, size, MADV_HUGEPAGE);
    return {static_cast<std::byte*>(data), size};
  }

  void give_back(Block block) {
    const std::scoped_lock lock(mutex_);
    idle_.push_front(block);
    for (idle_bytes_ += block.size; idle_bytes_ > kMostIdleBytes || idle_.size() > kMostIdleBlocks;
         idle_.pop_back()) {
      munmap(idle_.back().data, idle_.back().size);
      idle_bytes_ -= idle_.back().size;
    }
  }

 private:
  std::mutex mutex_;
  std::list<Block> idle_;
  std::size_t idle_bytes_ = 0;
};

}  // namespace

void prefer_huge_pages(void* data, std::size_t bytes) {
  constexpr std::size_t kHugePage = 2 << 20;
  if (bytes >= 2 * kHugePage && std::align(kHugePage, kHugePage, data, bytes) != nullptr)
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
}

std::shared_ptr<std::byte> recycled_memory(std::size_t bytes) {
  if (bytes < kLeastKept) return {new std::byte[bytes], std::default_delete<std::byte[]>()};
  const BlockPool::Block block = BlockPool::get().take(bytes);
  return {block.data, [block](std::byte*) { BlockPool::get().give_back(block); }};
}

}  // namespace widelane
