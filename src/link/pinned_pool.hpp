// Page-locked memory, which takes milliseconds to get and so is kept for reuse, under one cap.
#pragma once

#include <cstddef>
#include <memory>

namespace widelane {

/// Goes back to the pool when destroyed, so no queued work may still use it then.
class PinnedBlock {
 public:
  PinnedBlock() = default;
  /// Aligned to 256 bytes. Throws an Error if it would pass the cap. A GPU must be current.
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

bool pinned_pool_holds(const std::byte* address);
/// Whether a block of this size can be had without passing the cap.
bool pinned_pool_has_room(std::size_t bytes);

}  // namespace widelane
