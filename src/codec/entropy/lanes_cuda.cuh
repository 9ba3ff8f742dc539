// The GPU back end of lanes.hpp, in which a lane is a thread of a warp. All 32 threads must call
// every function here together.
#pragma once

#include <cstddef>

#include "codec/entropy/code.hpp"
#include "format/checksum.hpp"

#define WL_LEVEL warp
#define WL_OUTLINE __device__ __noinline__ inline

namespace widelane::warp {

inline constexpr u32 kLanes = 32;
inline constexpr u32 kAllLanes = ~0U;
/// Whether encoders pipeline their loads in software, to hide the latency of memory.
inline constexpr bool kLoadsAhead = true;
/// Whether hot loops are compiled again for each of their common cases.
inline constexpr bool kSpecialises = true;

using Lanes = u32;
using Mask = bool;

WL_DEVICE void assume_global(const void* address) { __builtin_assume(__isGlobal(address)); }
WL_DEVICE void assume_shared(const void* address) { __builtin_assume(__isShared(address)); }

WL_DEVICE Mask all_lanes() { return true; }
WL_DEVICE Lanes select(Mask mask, Lanes a, Lanes b) { return mask ? a : b; }
WL_DEVICE Lanes lane_index() { return threadIdx.x % kLanes; }
WL_DEVICE bool any(Mask mask) { return __any_sync(kAllLanes, mask) != 0; }
WL_DEVICE u32 or_across(Lanes a) { return __reduce_or_sync(kAllLanes, a); }
template <class T>
WL_DEVICE Lanes gather(const T* table, Lanes index) {
  return table[index];
}
template <class T>
WL_DEVICE void scatter(T* table, Lanes index, Lanes value) {
  table[index] = static_cast<T>(value);
}
WL_DEVICE Lanes divide(Lanes x, Lanes divisor) { return x / divisor; }

WL_DEVICE Lanes least(Lanes a, Lanes b) { return min(a, b); }
WL_DEVICE Lanes greatest(Lanes a, Lanes b) { return max(a, b); }
WL_DEVICE Lanes shift_signed(Lanes a, u32 bits) { return static_cast<int>(a) >> bits; }
WL_DEVICE Lanes top_bits(Lanes a, Lanes count) { return __funnelshift_l(a, 0, count); }
WL_DEVICE Lanes top_halves(Lanes low, Lanes high) { return __byte_perm(low, high, 0x7632); }
WL_DEVICE Lanes drop_top(Lanes a, Lanes count) { return __funnelshift_l(0, a, count); }
WL_DEVICE Lanes byte_of(Lanes a, u32 k) { return __byte_perm(a, 0, 0x4440 + k); }
WL_DEVICE Lanes second_bytes(const Lanes (&a)[4]) {
  return __byte_perm(__byte_perm(a[0], a[1], 0x51), __byte_perm(a[2], a[3], 0x51), 0x5410);
}
WL_DEVICE Lanes float_bits(Lanes a) { return __float_as_uint(__int2float_rn(a)); }

WL_DEVICE u32 sum_across(Lanes a) { return __reduce_add_sync(kAllLanes, a); }
WL_DEVICE u32 max_across(Lanes a) { return __reduce_max_sync(kAllLanes, a); }
WL_DEVICE u32 lane_value(Lanes a, u32 lane) { return __shfl_sync(kAllLanes, a, lane); }
WL_DEVICE Lanes left_neighbour(Lanes a) { return __shfl_up_sync(kAllLanes, a, 1); }
WL_DEVICE Lanes right_neighbour(Lanes a) { return __shfl_down_sync(kAllLanes, a, 1); }

template <u32 kBy>
WL_DEVICE Lanes shift_lanes(Lanes a, Lanes before) {
  return __shfl_sync(kAllLanes, lane_index() < kLanes - kBy ? a : before, lane_index() - kBy);
}

WL_DEVICE Lanes running_sum(Lanes a) {
  WL_UNROLL
  for (u32 step = 1; step < kLanes; step *= 2) {
    // The shuffle's predicate output says whether the source lane exists, which saves a comparison.
    asm volatile(
        "{ .reg .pred p; .reg .u32 t; shfl.sync.up.b32 t|p, %0, %1, 0, -1; @p add.u32 %0, %0, t; }"
        : "+r"(a)
        : "r"(step));
  }
  return a;
}

WL_DEVICE void tally(u32* table, Lanes index, u32 count) {
  if (lane_index() < count) atomicAdd(table + index, 1);
}

using Codes = Code;
WL_DEVICE Codes look_up(const Code* table, Lanes index) { return table[index]; }
WL_DEVICE Lanes divide_approx(Lanes x, const Codes& code) { return __umulhi(x, code.reciprocal); }

/// Loads one quad for the whole warp. Using a global load lets the compiler see that the result is
/// warp-uniform.
WL_DEVICE Quad load_common(const std::byte* from) {
  return bits_as<Quad>(__ldca(reinterpret_cast<const uint4*>(from)));
}

template <class T>
WL_DEVICE Lanes load_lanes(const std::byte* from, u32 count = kLanes, u32 stride = sizeof(T)) {
  return lane_index() < count ? load<T>(from + lane_index() * stride) : 0;
}

template <class T>
WL_DEVICE void store_lanes(std::byte* to, Lanes a, u32 count = kLanes, u32 stride = sizeof(T)) {
  if (lane_index() < count) store(to + lane_index() * stride, static_cast<T>(a));
}

/// For a full batch of rows, all the loads are issued before the first result is used.
template <class T, u32 kMostRows, class Map, class Use>
WL_DEVICE void load_mapped(const std::byte* from, u64 pitch, u32 rows, u32 count, u32 stride,
                           Map map, Use use) {
  assume_global(from);
  from += lane_index() * stride;
  const bool present = lane_index() < count;
  if (rows == kMostRows && pitch >> 32 == 0) {
    decltype(T{} + 0U) values[kMostRows] = {};
    WL_UNROLL
    for (u32 row = 0; row < kMostRows; ++row) {
      if (present) values[row] = load<T>(from + u64{row} * static_cast<u32>(pitch));
    }
    WL_UNROLL
    for (u32 row = 0; row < kMostRows; ++row) use(row, map(values[row]));
    return;
  }
#pragma unroll 1
  for (u32 row = 0; row < rows; row += 2, from += 2 * pitch) {
    const T first = present ? load<T>(from) : T{0};
    const T second = present && row + 1 < rows ? load<T>(from + pitch) : T{0};
    use(row, map(first));
    use(row + 1, map(second));
  }
}

template <class T, u32 kMostRows, class Get, class Map>
WL_DEVICE void store_mapped(std::byte* to, u64 pitch, u32 rows, u32 count, u32 stride, bool updates,
                            Get get, Map map) {
  assume_global(to);
  to += lane_index() * stride;
  if (lane_index() >= count) return;
  if (rows == kMostRows && pitch >> 32 == 0 && !updates) {
    WL_UNROLL
    for (u32 row = 0; row < kMostRows; ++row)
      store(to + u64{row} * static_cast<u32>(pitch), map(get(row), T{0}));
    return;
  }
#pragma unroll 1
  for (u32 row = 0; row < rows; ++row, to += pitch)
    store(to, map(get(row), updates ? load<T>(to) : T{0}));
}

template <class T>
WL_DEVICE void copy_lanes(std::byte* to, u32 to_stride, const std::byte* from, u32 from_stride,
                          u32 count) {
  const u32 lane = lane_index();
  if (lane < count) store(to + lane * to_stride, load<T>(from + lane * from_stride));
}

WL_DEVICE bool can_access(const std::byte* address, u64 stride, u32 alignment) {
  return (reinterpret_cast<std::uintptr_t>(address) | stride) % alignment == 0;
}
WL_DEVICE void prefetch(const std::byte* /*address*/, u32 /*bytes*/) {}
inline constexpr u32 kPrefetchedRows = kLanes / 2;
/// Prefetches into L2 the first and last byte of kPrefetchedRows rows, each `bytes` long.
WL_DEVICE void prefetch_rows(const std::byte* first, u64 pitch, u32 bytes) {
  first += lane_index() / 2 * pitch + lane_index() % 2 * (bytes - 1);
  asm volatile("prefetch.global.L2 [%0];" ::"l"(first));
}
WL_DEVICE bool is_leader() { return lane_index() == 0; }
WL_DEVICE void sync_lanes() { __syncwarp(); }

class WordWriter {
 public:
  WL_DEVICE explicit WordWriter(std::byte* words)
      : words_(reinterpret_cast<u16*>(words)), below_((1U << lane_index()) - 1) {}

  WL_DEVICE void push(Mask chosen, Lanes values) {
    const u32 votes = __ballot_sync(kAllLanes, chosen);
    u16* place = words_ + (count_ + __popc(votes & below_));
    // The store is predicated in PTX, because the compiler would branch around the address
    // arithmetic.
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u16 [%0], %1; }" ::"l"(place),
                 "h"(static_cast<u16>(values)), "r"(static_cast<u32>(chosen)));
    count_ += __popc(votes);
  }
  [[nodiscard]] WL_DEVICE u32 count() const { return count_; }

 private:
  u16* words_;
  u32 below_;
  u32 count_ = 0;
};

/// Pops the stack of words through a ring buffer in shared memory. The next 512 bytes are always
/// being loaded into registers. It also sums the checksum terms of the quads that pass through.
class WordReader {
 public:
  static constexpr u32 kRingQuads = 2 * kLanes;

  WL_DEVICE explicit WordReader(Quad* ring) : ring_(ring), from_me_(~0U << lane_index()) {}

  WL_DEVICE void open(const std::byte* chunk, u32 offset, u32 count) {
    quads_ = reinterpret_cast<const Quad*>(chunk + offset);
    first_ = offset / sizeof(Quad);
    size_ = ceil_div(count, 8U);
    left_ = static_cast<int>(2 * count);
    floor_ = static_cast<int>(ceil_div<u32>(left_, kPieceBytes) * kPieceBytes);
    fetch();
    top_up();
    top_up();
  }

  /// Refills the ring so that it has enough words for the next eight pops.
  WL_DEVICE void top_up() {
    if (left_ > floor_ + kPieceBytes) return;
    floor_ -= kPieceBytes;
    const u32 place = floor_ / static_cast<int>(sizeof(Quad)) + lane_index();
    __syncwarp();
    ring_[place % kRingQuads] = next_;
    __syncwarp();
    fetch();
    // The quad is read back from the ring, so that its registers are free for the next fetch at
    // once. The term is masked by a multiplication, because after a branch the compiler could no
    // longer assume that the warp is converged.
    sum_ += checksum_term(ring_[place % kRingQuads], first_ + place) * (place < size_ ? 1U : 0U);
  }

  WL_DEVICE Lanes pop(Mask chosen) {
    const u32 votes = __ballot_sync(kAllLanes, chosen);
    const u32 at = (left_ - 2 * __popc(votes & from_me_)) & (kRingQuads * sizeof(Quad) - 2);
    left_ -= 2 * __popc(votes);
    return load<u16>(reinterpret_cast<const std::byte*>(ring_) + at);
  }
  [[nodiscard]] WL_DEVICE bool is_spent() const { return left_ == 0; }

  /// Once is_spent(), this is the lane's part of the checksum terms of the chunk's quads from
  /// first() to end().
  [[nodiscard]] WL_DEVICE u64 sum() const { return sum_; }
  [[nodiscard]] WL_DEVICE u32 first() const { return first_; }
  [[nodiscard]] WL_DEVICE u32 end() const { return first_ + size_; }

 private:
  static constexpr int kPieceBytes = kLanes * sizeof(Quad);

  WL_DEVICE void fetch() {
    const u32 place = (floor_ - kPieceBytes) / static_cast<int>(sizeof(Quad)) + lane_index();
    // Below the bottom of the stack, `place` wraps to a huge number and quad 0 is loaded instead.
    // That is safe even for an empty stack, because the chunk's states follow it.
    next_ = quads_[place < size_ ? place : 0];
  }

  Quad* ring_;
  u32 from_me_;
  const Quad* quads_ = nullptr;
  u32 first_ = 0;
  u32 size_ = 0;
  int left_ = 0;   // Bytes not yet popped.
  int floor_ = 0;  // The offset in the stack of the lowest byte that the ring holds.
  Quad next_{};
  u64 sum_ = 0;
};

}  // namespace widelane::warp
