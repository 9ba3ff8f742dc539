// How a frame's chunks are grouped for a pipeline, and the ring of buffers that they pass through.
#pragma once

#include <functional>
#include <vector>

#include "codec/job.hpp"
#include "link/block_copy.hpp"

namespace widelane {

/// Whether a block of threads takes each chunk all at once. Otherwise a warp goes through its
/// words.
inline bool has_a_block_a_chunk(const Layout& layout) {
  return layout.knows_size() || layout.has_block_per_chunk();
}

/// Buffers in a ring: one being filled, one being emptied, and one to absorb a delay.
inline constexpr u32 kRingSlots = 3;

struct Segment {
  u32 first;
  u32 count;
};

class Segments {
 public:
  /// Which ends of the pipeline have a codec, and so small segments.
  enum Ends : u8 { kNeither = 0, kStart = 1, kEnd = 2, kBoth = 3 };

  /// A segment's chunks take at most `most_bytes`, or it is one chunk. With `in_windows`,
  /// each covers a window of the tensor.
  Segments(const Layout& layout, Ends ends, u64 most_bytes, bool in_windows = false);

  [[nodiscard]] u32 size() const { return static_cast<u32>(list_.size()); }
  [[nodiscard]] const Segment& operator[](u32 k) const { return list_[k]; }
  [[nodiscard]] u32 most_chunks() const { return most_chunks_; }
  [[nodiscard]] u32 slots() const { return lesser(size(), kRingSlots); }

  /// What encoding any one segment needs.
  [[nodiscard]] u64 scratch_bytes() const { return widelane::scratch_bytes(layout_, most_chunks_); }

  /// The job for segment `k`, with offsets that count from its first chunk. The caller adds where
  /// its index and chunks lie.
  [[nodiscard]] Job job(u32 k, void* tensor) const;
  /// The same where only a window of the tensor exists.
  [[nodiscard]] Job job(u32 k, const Window& window) const {
    return job(k, window.data - window.first);
  }

  [[nodiscard]] Window window(u32 k, std::byte* data) const;
  /// Room for any one window, or 0 without them.
  [[nodiscard]] u64 window_bytes() const { return window_bytes_; }

 private:
  Layout layout_;
  std::vector<Segment> list_;
  u32 most_chunks_ = 0;
  u64 window_bytes_ = 0;
};

/// Whether runs of its chunks cover runs of the tensor's bytes.
inline bool has_windows(const Layout& layout) {
  return !layout.in_panels && layout.kind != Codec::Kind::kVideo;
}

/// Calls `pipeline` with the most bytes for a segment, and again with fewer if the GPU has no room
/// for its buffers. It must allocate them before it queues any work.
void fit_in_memory(const std::function<void(u64)>& pipeline);

/// A copy is up to a tenth slower unless its host address is aligned to this.
inline constexpr u64 kCopyAlignment = 128;

inline u64 pad_for_copy(u64 bytes) { return ceil_div(bytes, kCopyAlignment) * kCopyAlignment; }
inline u64 skew_of(const std::byte* address) {
  return reinterpret_cast<std::uintptr_t>(address) % kCopyAlignment;
}

}  // namespace widelane
