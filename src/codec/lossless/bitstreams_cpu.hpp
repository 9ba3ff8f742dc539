// The CPU back end of bitstreams.hpp. It works on big-endian words, so that a bitstream can be read
// at any byte offset, with a gather. The writer records each put() for all lanes as one vector, and
// concatenates the fields lane by lane at the end.
#pragma once

#include "codec/entropy/lanes.hpp"
#include "codec/lossless/float_format.hpp"

#define WL_UNROLL_ON_GPU _Pragma("GCC unroll 1")

namespace widelane::WL_LEVEL {

WL_INLINE Lanes opaque(const Lanes& value) { return value; }

template <class T>
class LaneTable {
 public:
  WL_INLINE LaneTable(const T* entries, const Lanes& first) : entries_(entries), first_(first) {}
  WL_INLINE Lanes operator[](const Lanes& index) const { return gather(entries_, first_ + index); }
  [[nodiscard]] WL_INLINE Lanes by_code(const Lanes& ahead) const { return (*this)[ahead >> 1]; }

 private:
  const T* entries_;
  Lanes first_;
};

/// Swaps the bytes of each 32-bit word, between a chunk's order and big-endian. It may work in
/// place.
WL_INLINE void swap_words(std::byte* to, const std::byte* from, u32 bytes) {
  u32 at = 0;
  for (; at + sizeof(Part) <= bytes; at += sizeof(Part))
    store(to + at, swap_bytes(load<Part>(from + at)));
  for (; at < bytes; at += sizeof(u32)) store(to + at, __builtin_bswap32(load<u32>(from + at)));
}

class BitstreamReader {
 public:
  WL_INLINE BitstreamReader(const std::byte* bytes, const Lanes& position)
      : bytes_(bytes), position_(position) {
    skip(0U);
  }

  [[nodiscard]] WL_INLINE const Lanes& peek() const { return next_; }
  [[nodiscard]] WL_INLINE Lanes ahead() const { return next_ >> (32 - lossless::kAheadBits); }
  [[nodiscard]] WL_INLINE const Lanes& position() const { return position_; }

  WL_INLINE void skip(const Lanes& count) {
    position_ = position_ + count;
    next_ = swap_bytes(gather(bytes_, position_ >> 3)) << (position_ & 7U);
  }
  WL_INLINE void skip_entry(const Lanes& entry) { skip(entry & lossless::kCountMask); }
  /// The additions are done in the low half, with one shift at the end, because a core has fewer
  /// shift units than adders.
  template <u32 kShift>
  WL_INLINE Lanes take_head(const Lanes& entry, const Lanes& window) {
    const Lanes count = (entry & lossless::kCountMask) - lossless::kAheadBits;
    const Lanes bits = next_ >> (32U - count);
    skip(count);
    return (bits + ((entry & ~lossless::kCountMask) >> kShift) + (window >> 16)) << 16;
  }

 private:
  const std::byte* bytes_;
  Lanes position_, next_;
};

/// Appends bits to a single bitstream. It may write up to eight bytes past the end.
class BitAppender {
 public:
  WL_INLINE explicit BitAppender(std::byte* bytes) : bytes_(bytes) {}

  /// Appends `count` bits, at most 56.
  WL_INLINE void put(u64 bits, u64 count) {
    const u64 at = length_ / 8;
    last_ = last_ << count | bits;
    length_ += count;
    store(bytes_ + at, __builtin_bswap64(last_ << ((8 * at - length_) & 63)));
  }
  [[nodiscard]] WL_INLINE u32 length() const { return static_cast<u32>(length_); }

 private:
  std::byte* bytes_;
  u64 last_ = 0;
  u64 length_ = 0;
};

class BitstreamWriter {
 public:
  WL_INLINE void restart() {
    end_ = fields_;
    lengths_ = overflowed_ = 0U;
    allowed_ = lossless::kSlackBits;
  }
  /// This writer has space for any bitstream. It still applies the GPU's overflow rule, so that
  /// every machine writes the same frame.
  WL_INLINE void allow(u32 bits_read) {
    overflowed_ = overflowed_ | (lengths_ >= allowed_);
    allowed_ = bits_read + lossless::kSlackBits;
  }
  WL_INLINE void put(const Lanes& bits, const Lanes& count) {
    *end_++ = (bits << 8) | count;
    lengths_ = lengths_ + count;
  }
  WL_INLINE void put_entry(const Lanes& bits, const Lanes& entry) {
    put(bits, entry & lossless::kCountMask);
  }
  [[nodiscard]] WL_INLINE Lanes finish() {
    *end_ = 0U;
    allow(0);
    return select(overflowed_, lossless::kMostBitstreamBits, lengths_);
  }

  WL_INLINE void append_to(BitAppender& appender) const {
    const auto pairs = static_cast<u32>(end_ - fields_ + 1) / 2;
    u64 joined[kMostPuts / 2][kLanes];
    for (u32 pair = 0; pair < pairs; ++pair) {
      u32 two[2][kLanes];
      memcpy(two, fields_ + 2 * pair, sizeof two);
      for (u32 lane = 0; lane < kLanes; ++lane) {
        const u64 first = two[0][lane];
        const u64 second = two[1][lane];
        joined[pair][lane] = ((first & ~u64{0xFF}) << (second & 0xFF)) + (first & 0xFF) + second;
      }
    }
    BitAppender own = appender;  // A local copy stays in registers, as no store can alias it.
    for (u32 lane = 0; lane < kLanes; ++lane) {
#pragma GCC unroll 4
      for (u32 pair = 0; pair < pairs; ++pair)
        own.put(joined[pair][lane] >> 8, joined[pair][lane] & 63);
    }
    appender = own;
  }

 private:
  /// A part needs one put() for each 16 bits of its numbers, plus those for the marks.
  static constexpr u32 kMostPuts = lossless::kMostBitstreamBits / 16 + 16;

  Lanes fields_[kMostPuts + 1];
  Lanes* end_;
  Lanes lengths_;
  Mask overflowed_;
  u32 allowed_;
};

}  // namespace widelane::WL_LEVEL
