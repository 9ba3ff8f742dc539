// The prefix code of a tile of 8-bit floats. Each byte value is a symbol, and each tile has a
// canonical code of its own.
//
// The chunk is laid out like that of wider floats (float_format.hpp), with the 256 code lengths in
// place of the shapes. A tile is a contiguous run of bytes, seen as rows of 128, of which each lane
// has four.
#pragma once

#include "codec/lossless/bitstreams.hpp"
#include "codec/lossless/rows.hpp"

namespace widelane::float8 {

inline constexpr u32 kValues = 256;
inline constexpr u32 kRowBytes = 128;
inline constexpr u32 kPartRows = 64;
inline constexpr u32 kPartBytes = kPartRows * kRowBytes;
/// The rows in one iteration of the fast loops.
inline constexpr u32 kBatchRows = 8;

/// The longest code. A slot is one of the 2^kCodeBits patterns of that length, so a code of `n`
/// bits owns 2^(kCodeBits - n) slots.
inline constexpr u32 kCodeBits = 10;
inline constexpr u32 kSlots = 1 << kCodeBits;
/// A value without a code is written as four ones and then its own eight bits. So two numbers never
/// take more than 24 bits, which is what a bitstream moves in one step.
inline constexpr u32 kEscape = 0xF00;
inline constexpr u32 kEscapedBits = 12;
/// The slots that are left for codes, below those that start with the escape.
inline constexpr u32 kCodeSlots = kSlots - kSlots / 16;

static_assert(kValues / 2 == lossless::kBitstreamsAt - lossless::kShapesAt);
static_assert(kPartBytes * lossless::kMostParts == kMostFloatTileBytes);
static_assert(kPartRows * 4 * kEscapedBits / 8 + 16 <= lossless::kOverrunBytes);

}  // namespace widelane::float8

namespace widelane::WL_LEVEL {

/// A tile of 8-bit floats, or a part of one.
struct ByteRun {
  std::byte* data;
  u32 size;

  [[nodiscard]] WL_DEVICE u32 parts() const { return ceil_div(size, float8::kPartBytes); }
  [[nodiscard]] WL_DEVICE ByteRun part(u32 index) const {
    const u32 first = lesser(index * float8::kPartBytes, size);
    return {data + first, lesser(size - first, float8::kPartBytes)};
  }
  [[nodiscard]] WL_DEVICE u32 rows() const { return ceil_div(size, float8::kRowBytes); }
  /// Whether the fast loops can take this part, 32 bits at a time and without bounds checks.
  [[nodiscard]] WL_DEVICE bool is_whole() const {
    return size % (float8::kBatchRows * float8::kRowBytes) == 0 && can_access(data, 0, 4);
  }
  /// The number of lanes that have a byte `k` in this row.
  [[nodiscard]] WL_DEVICE u32 lanes_with(u32 row, u32 k) const {
    const u32 first = row * float8::kRowBytes + k;
    return lesser(ceil_div(greater(size, first) - first, 4U), +kLanes);
  }
  /// The length of each lane's bytes in a part. A bitstream of exactly this length is raw.
  [[nodiscard]] WL_DEVICE Lanes raw_bits() const {
    const u32 last_row = size % float8::kRowBytes;
    const Lanes first = lane_index() * 4U;
    return (least(greatest(first, last_row) - first, 4U) + size / float8::kRowBytes * 4) * 8U;
  }
  /// The same bytes as one long row, for the functions of plain_tile.hpp.
  [[nodiscard]] WL_DEVICE TileRows as_row() const {
    return {data, {0, 0, 1, size, size, false}, 1};
  }
};

/// Each lane has the code lengths of eight consecutive values, four bits each and the lowest value
/// first. A length of 0 stands for the escape.
class Float8Code {
 public:
  static constexpr u32 kOwnValues = float8::kValues / kLanes;

  WL_DEVICE explicit Float8Code(const Lanes& lengths) : lengths_(lengths) {}

  /// Chooses the lengths for a histogram, which must not be empty.
  ///
  /// Rounding `scale * count` down to a power of two gives the best code that uses so many slots,
  /// so a binary search finds the largest scale that fits. It may end where one frequent value is
  /// about to double, with many slots unused. A second search hands those to the other values.
  WL_DEVICE static Float8Code fit(const u32* counts) {
    Lanes shares[kOwnValues];
    Lanes total = 0U;
    WL_UNROLL
    for (u32 k = 0; k < kOwnValues; ++k) {
      shares[k] = load_lanes<u32>(reinterpret_cast<const std::byte*>(counts + k), kLanes,
                                  kOwnValues * sizeof(u32));
      total = total + shares[k];
    }
    // The shares add up to at most 2^24, and a scale of 128 turns them into kSlots.
    const u32 unit = (1U << 24) / sum_across(total);
    const auto slots_at = [](const Lanes& share, u32 scale) WL_LAMBDA {
      const Lanes slots = least((share * scale) >> 13, float8::kSlots / 2);
      return (Lanes(1U) << (exponent_of(slots | 1U))) & slots;
    };
    u32 scale = 128 * float8::kCodeSlots / float8::kSlots;
    Lanes slots[kOwnValues];
    WL_UNROLL
    for (u32 k = 0; k < kOwnValues; ++k) {
      shares[k] = (shares[k] * unit) >> 8;
      slots[k] = slots_at(shares[k], scale);
    }
    u32 spare = float8::kCodeSlots - sum_of(slots);
    for (u32 trial = 0; trial < 16 && spare > 0; ++trial) {
      const u32 tried_scale = scale + (128 >> trial % 8);
      Lanes tried[kOwnValues];
      WL_UNROLL
      for (u32 k = 0; k < kOwnValues; ++k)
        tried[k] = select(Lanes(spare) < slots[k], slots[k], slots_at(shares[k], tried_scale));
      const u32 used = sum_of(tried);
      if (used > float8::kCodeSlots) continue;
      scale = tried_scale;
      spare = float8::kCodeSlots - used;
      WL_UNROLL
      for (u32 k = 0; k < kOwnValues; ++k) slots[k] = tried[k];
    }
    Lanes lengths = 0U;
    WL_UNROLL
    for (u32 k = 0; k < kOwnValues; ++k) {
      const Lanes length = select(slots[k] == 0U, 0U, float8::kCodeBits - exponent_of(slots[k]));
      lengths = lengths | (length << 4 * k);
    }
    return Float8Code(lengths);
  }

  [[nodiscard]] WL_DEVICE const Lanes& lengths() const { return lengths_; }
  [[nodiscard]] WL_DEVICE Lanes length(u32 k) const { return (lengths_ >> 4 * k) & 15U; }
  WL_DEVICE static Lanes value(u32 k) { return lane_index() * kOwnValues + k; }

  /// Whether no code is too long, and all fit below the escape.
  [[nodiscard]] WL_DEVICE bool is_valid() const {
    Lanes slots[kOwnValues];
    WL_UNROLL
    for (u32 k = 0; k < kOwnValues; ++k) {
      slots[k] = select(length(k) == 0U, 0U, Lanes(float8::kSlots) >> length(k));
      slots[k] = select(Lanes(float8::kCodeBits) < length(k), float8::kSlots, slots[k]);
    }
    return sum_of(slots) <= float8::kCodeSlots;
  }

  /// Numbers the values that have codes in canonical order, which is by length and then by value.
  /// For each length in turn, first_of(length, count) returns the number of its first value.
  template <class FirstOf>
  WL_DEVICE void number(Lanes (&numbers)[kOwnValues], FirstOf first_of) const {
    WL_UNROLL
    for (Lanes& number : numbers) number = 0U;
    for (u32 bits = 1; bits <= float8::kCodeBits; ++bits) {
      Lanes own = 0U;
      WL_UNROLL
      for (u32 k = 0; k < kOwnValues; ++k) own = own + select(length(k) == bits, 1U, 0U);
      const Lanes ends = running_sum(own);
      Lanes next = ends - own + first_of(bits, lane_value(ends, kLanes - 1));
      WL_UNROLL
      for (u32 k = 0; k < kOwnValues; ++k) {
        numbers[k] = select(length(k) == bits, next, numbers[k]);
        next = next + select(length(k) == bits, 1U, 0U);
      }
    }
  }

 private:
  /// The base-2 logarithm, rounded down, of a number from 1 to 2^24.
  WL_DEVICE static Lanes exponent_of(const Lanes& number) {
    return (float_bits(number) >> 23) - 127U;
  }
  WL_DEVICE static u32 sum_of(const Lanes (&slots)[kOwnValues]) {
    Lanes sum = 0U;
    WL_UNROLL
    for (const Lanes& some : slots) sum = sum + some;
    return sum_across(sum);
  }

  Lanes lengths_;
};

}  // namespace widelane::WL_LEVEL
