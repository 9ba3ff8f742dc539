// Page-locked memory, which takes milliseconds to get and so is kept for reuse, under one cap.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "widelane/error.hpp"

namespace widelane {

/// The cap has been reached, or the system pins no more.
class OutOfPinnedMemory : public OutOfMemory {
 public:
  using OutOfMemory::OutOfMemory;
};

/// Goes back to the pool when destroyed, so no queued work may still use it then.
class PinnedBlock {
 public:
  PinnedBlock() = default;
  /// Aligned to 256 bytes. Throws OutOfPinnedMemory if the reclaimers cannot make room for it. A
  /// GPU must be current.
  explicit PinnedBlock(std::size_t bytes);
  PinnedBlock(PinnedBlock&& other) noexcept { swap(other); }
  PinnedBlock& operator=(PinnedBlock&& other) noexcept {
    swap(other);
    return *this;
  }
  ~PinnedBlock() { shrink(0); }

  [[nodiscard]] std::byte* data() const { return data_; }
  /// Gives back all but the first `bytes`.
  void shrink(std::size_t bytes) noexcept;

 private:
  void swap(PinnedBlock& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
  }

  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

/// Zeroed, for the few words in which kernels report to the host. They do not count against the
/// cap. A GPU must be current.
std::shared_ptr<std::byte> pinned_mailbox(std::size_t bytes);

/// Lets a cache keep pinned memory only until somebody needs it. While this lives, a block that
/// cannot be had calls `reclaim`, on any thread. That should free about so many bytes, must take
/// none, and returns false if it has nothing left to free.
class PinnedReclaimer {
 public:
  using Reclaim = std::function<bool(std::size_t bytes)>;

  explicit PinnedReclaimer(Reclaim reclaim);
  PinnedReclaimer(const PinnedReclaimer&) = delete;
  PinnedReclaimer& operator=(const PinnedReclaimer&) = delete;
  ~PinnedReclaimer();

 private:
  Reclaim reclaim_;
};

bool pinned_pool_holds(const std::byte* address);
/// Whether a cache may keep so many more bytes pinned, and still leave room for transfers.
bool pinned_pool_can_spare(std::size_t bytes);

}  // namespace widelane
