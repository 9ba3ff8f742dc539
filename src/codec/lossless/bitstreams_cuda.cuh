// The GPU back end of bitstreams.hpp, with the bitstreams in shared memory.
#pragma once

#include "codec/entropy/lanes.hpp"
#include "codec/lossless/float_format.hpp"
#include "codec/shared_memory.cuh"

#define WL_UNROLL_ON_GPU WL_UNROLL

namespace widelane::warp {

/// Each lane keeps its table's shared-memory address, so that a look-up only has to add the index.
template <class T>
class LaneTable {
 public:
  WL_DEVICE LaneTable(const T* entries, Lanes first)
      : address_(opaque(shared_address(entries + first))) {}
  WL_DEVICE Lanes operator[](Lanes index) const {
    return *shared_at<T>(address_ + index * u32{sizeof(T)});
  }
  /// Looks up the entry that bits 1 to 7 of `ahead` select. The table must be aligned to 256 bytes.
  [[nodiscard]] WL_DEVICE Lanes by_code(Lanes ahead) const {
    return *shared_at<T>(sizeof(T) == 2 ? address_ | (ahead & 0xFE)
                                        : address_ + 2 * (ahead & 0xFE));
  }

 private:
  u32 address_;
};

/// One funnel shift extracts both the current symbol's bits and the next prefix code, so the next
/// table look-up never waits for the refill of the bit buffer.
class BitstreamReader {
 public:
  WL_DEVICE BitstreamReader(const std::byte* words, Lanes position)
      : start_(shared_address(words)), address_(start_ + position / 32 * 4), shift_(position) {
    high_ = shared_at<u32>(address_)[0];
    low_ = shared_at<u32>(address_)[1];
    next_ = shared_at<u32>(address_)[2];
    ahead_ = peek() >> (32 - lossless::kAheadBits);
  }

  [[nodiscard]] WL_DEVICE Lanes peek() const { return __funnelshift_l(low_, high_, shift_); }
  [[nodiscard]] WL_DEVICE Lanes ahead() const { return ahead_; }
  [[nodiscard]] WL_DEVICE Lanes position() const { return (address_ - start_) * 8 + shift_ % 32; }

  WL_DEVICE void skip(Lanes count) {
    advance(count);
    ahead_ = peek() >> (32 - lossless::kAheadBits);
  }
  /// Leaves ahead() stale.
  WL_DEVICE void skip_entry(Lanes entry) { advance(entry); }
  template <u32 kShift>
  WL_DEVICE Lanes take_head(Lanes entry, Lanes window) {
    const Lanes base = lossless::head_base<kShift>(entry, window);
    ahead_ = top_bits(peek(), entry);
    advance(entry - lossless::kAheadBits);
    return ahead_ * (0x10000U >> lossless::kAheadBits) + opaque(base);
  }

 private:
  WL_DEVICE void advance(Lanes count) {
    const u32 crossed = (shift_ ^ (shift_ + count)) & 32;
    shift_ += count;
    // The refill is predicated in PTX, because the compiler would branch.
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %4, 0;"
        "  @p mov.b32 %0, %1; @p mov.b32 %1, %3;"
        "  @p ld.shared.u32 %3, [%2 + 12]; @p add.u32 %2, %2, 4; }"
        : "+r"(high_), "+r"(low_), "+r"(address_), "+r"(next_)
        : "r"(crossed));
  }

  u32 start_, address_;
  u32 shift_;  // The bit position. Only its low six bits are used.
  u32 high_, low_, ahead_;
  u32 next_;  // Loaded a word early, so that no symbol waits for it.
};

/// Word k of each lane's bitstream lies in row k + 1 of 32 words, so there are no bank conflicts.
/// The input numbers share the buffer, from kNumbersAt on. Writes are clamped so that a bitstream
/// never overwrites numbers that have not been read yet.
class BitstreamWriter {
 public:
  static constexpr u32 kMostWords = lossless::kMostBitstreamBits / 32;
  static constexpr u32 kNumbersAt = lossless::kSlackBits / 8 * kLanes;
  static constexpr u32 kBytes = kNumbersAt + kMostWords * kLanes * sizeof(u32);

  WL_DEVICE explicit BitstreamWriter(std::byte* smem)
      : words_(opaque(shared_address(smem) + lane_index() * u32{sizeof(u32)})) {}

  WL_DEVICE void restart() {
    length_ = 0;
    most_ = 0;
    overflowed_ = false;
  }
  WL_DEVICE void allow(u32 bits_read) {
    __syncwarp();
    overflowed_ |= (length_ & kWholeWords) > most_;
    most_ = bits_read + lossless::kSlackBits - 32;
  }

  /// Always stores the last complete word, which is cheaper than testing whether it is new.
  WL_DEVICE void put(Lanes bits, Lanes count) {
    high_ = __funnelshift_l(low_, high_, count);
    low_ = __funnelshift_l(0, low_, count) + bits;
    length_ += count;
    *last_whole(most_) = __funnelshift_r(low_, high_, length_);
  }
  /// Uses a table entry as the count without masking it. Its other fields lie above any bit that a
  /// sum of counts can reach.
  WL_DEVICE void put_entry(Lanes bits, Lanes entry) { put(bits, entry); }

  WL_DEVICE Lanes finish() {
    allow(0);
    last_whole(lossless::kMostBitstreamBits)[kLanes] = __funnelshift_r(0, low_, length_);
    return overflowed_ ? lossless::kMostBitstreamBits : length_ & (kWholeWords + 31);
  }

  /// Word `k` of the lane's bitstream. `k` may be up to length / 32; that last word is padded with
  /// zeros.
  [[nodiscard]] WL_DEVICE u32 word(u32 k) const { return shared_at<u32>(words_)[(k + 1) * kLanes]; }

 private:
  static constexpr u32 kWholeWords = 4096 - 32;

  [[nodiscard]] WL_DEVICE u32* last_whole(u32 most) const {
    return shared_at<u32>(words_ + 4 * min(length_ & kWholeWords, most));
  }

  u32 words_;
  u32 high_ = 0, low_ = 0, length_ = 0, most_ = 0;
  bool overflowed_ = false;
};

}  // namespace widelane::warp
