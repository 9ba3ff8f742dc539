// The transfers of one save or load that are under way, each with the number of its chunk.
#pragma once

#include <algorithm>
#include <deque>

#include "link/pages.hpp"

namespace widelane::storage {

class TransferWindow {
 public:
  /// On a GPU it has room for enough chunks to keep the link busy while a model holds the SMs. The
  /// CPU has finished each one before the next starts.
  TransferWindow(const PagedKv& kv, std::int64_t chunk_tokens) {
    constexpr std::size_t kBytes = 128 << 20;
    if (widelane::device_of(kv).is_cuda())
      most_ = std::clamp<std::size_t>(kBytes / (bytes_a_token(kv) * chunk_tokens), 2, 16);
  }
  TransferWindow(const TransferWindow&) = delete;
  TransferWindow& operator=(const TransferWindow&) = delete;
  ~TransferWindow() { clear(); }

  [[nodiscard]] bool empty() const { return transfers_.empty(); }
  [[nodiscard]] bool has_room() const { return transfers_.size() < most_; }
  void push(std::size_t chunk, Transfer transfer) {
    transfers_.emplace_back(chunk, std::move(transfer));
  }
  std::pair<std::size_t, Transfer> pop() {
    auto oldest = std::move(transfers_.front());
    transfers_.pop_front();
    return oldest;
  }

  /// Waits until none of them uses the cache, and drops their results.
  void clear() noexcept {
    while (!empty()) {
      try {
        pop().second.wait();
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): nobody wants the result.
      }
    }
  }

 private:
  std::size_t most_ = 1;
  std::deque<std::pair<std::size_t, Transfer>> transfers_;
};

}  // namespace widelane::storage
