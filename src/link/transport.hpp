// The middle of a pipeline: copies, by the copy engines, from its source's memory to its sink's.
#pragma once

#include <array>
#include <cstdint>

#include "core/portable.hpp"
#include "core/streams.hpp"
#include "link/pinned_pool.hpp"

namespace widelane {

/// A copy is up to a tenth slower unless its host address is aligned to this.
inline constexpr u64 kCopyAlignment = 128;

inline u64 pad_for_copy(u64 bytes) { return ceil_div(bytes, kCopyAlignment) * kCopyAlignment; }
inline u64 misalignment(const std::byte* address) {
  return reinterpret_cast<std::uintptr_t>(address) % kCopyAlignment;
}

enum class Route : u8 {
  kToHost,
  kFromHost,
  kLocal,   ///< Within one GPU.
  kStaged,  ///< Between GPUs, through a ring in pinned memory.
  kPeer,
};

class Transport {
 public:
  /// About `bytes` will be carried.
  Transport(Route route, u64 bytes);

  /// Whether it carries them in several pieces, whose two hops overlap if they have two streams.
  [[nodiscard]] bool overlaps() const { return overlaps_; }
  [[nodiscard]] u64 carried() const { return carried_; }

  void copy(std::byte* to, const std::byte* from, u64 bytes);

  /// The streams that read the source and write the sink. They differ only on the staged route.
  DeviceStream reader, writer;
  Device source_device;

 private:
  static constexpr u32 kPieces = 3;

  void copy_through_host(std::byte* to, const std::byte* from, u64 bytes);

  Route route_;
  bool overlaps_ = false;
  u64 piece_bytes_ = 0, carried_ = 0;
  u32 pieces_ = 0;
  PinnedBlock ring_;
  std::array<StreamEvent, kPieces> uploaded_;
};

}  // namespace widelane
