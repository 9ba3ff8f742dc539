// A tile's rows as lanes. Each lane holds two columns, its sides: 2j and 2j + 1 of 16-bit floats,
// so that one 32-bit access moves both, and otherwise j and j + 32.
#pragma once

#include "codec/entropy/lanes.hpp"
#include "core/dtype.hpp"
#include "format/tiling.hpp"

namespace widelane::WL_LEVEL {

/// The lanes that have a column on one side, in a row of `columns`.
template <bool kPaired>
WL_DEVICE u32 lanes_on(u32 side, u32 columns) {
  if (kPaired) return (columns + 1 - side) / 2;
  return side == 0 ? lesser(columns, +kLanes) : greater(columns, +kLanes) - kLanes;
}

/// Numbers for the first `count` lanes, `stride` bytes apart.
struct Run {
  std::byte* bytes;
  u32 count;
  u32 stride;
};

/// A row whose sides are not paired, as two runs.
struct TileRow {
  static constexpr u32 kRuns = 2;

  std::byte* bytes;
  u32 columns;
  u32 stride;

  [[nodiscard]] WL_DEVICE Run run(u32 side) const {
    return {bytes + side * kLanes * stride, lanes_on<false>(side, columns), stride};
  }
};

struct TileRows {
  std::byte* numbers;
  Tile tile;
  u32 number_bytes;

  [[nodiscard]] WL_DEVICE u64 pitch() const { return tile.stride * number_bytes; }
  [[nodiscard]] WL_DEVICE std::byte* row(u32 index) const { return numbers + index * pitch(); }
  [[nodiscard]] WL_DEVICE u32 count() const { return tile.numbers(); }
  [[nodiscard]] WL_DEVICE u32 stored_bytes() const { return pad16(count() * number_bytes); }
  [[nodiscard]] WL_DEVICE bool is_aligned() const { return can_access(numbers, pitch(), 4); }
  /// Whether every row has all 64 columns, and can be moved 32 bits at a time.
  [[nodiscard]] WL_DEVICE bool is_whole() const {
    return tile.last_columns == kTileColumns && is_aligned();
  }

  template <class Use>
  WL_DEVICE void each_row(Use use) const {
    for (u32 i = 0; i < tile.rows; ++i) use(TileRow{row(i), tile.columns_in(i), number_bytes});
  }
  /// Stops when `use` returns false.
  template <class Use>
  WL_DEVICE void each_row_backwards(Use use) const {
    for (u32 i = tile.rows; i-- > 0;) {
      if (!use(TileRow{row(i), tile.columns_in(i), number_bytes})) return;
    }
  }
};

/// A float's leading word splits into a head (sign, exponent and seven bits of mantissa) and a
/// tail.
template <Number kNumber>
struct FloatFormat {
  static constexpr bool kDouble = kNumber == Number::kFloat64;
  static constexpr bool kPaired = kNumber == Number::kFloat16 || kNumber == Number::kBFloat16;
  static constexpr u32 kBytes = kDouble ? 8 : kPaired ? 2 : 4;
  static constexpr u32 kWordBits = kPaired ? 16 : 32;
  static constexpr u32 kExponentBits = kDouble ? 11 : kNumber == Number::kFloat16 ? 5 : 8;
  static constexpr u32 kHeadBits = kExponentBits + 8;
  static constexpr u32 kTailBits = kWordBits - kHeadBits;
  static constexpr u32 kSign = 1U << (kWordBits - 1);
  /// The tail travels in pieces: what is left of the leading word, then a double's other two
  /// halves.
  static constexpr u32 kPieces = kDouble ? 3 : kTailBits > 0 ? 1 : 0;
  /// Whether both sides' tails take one step, unless the tile is sparse.
  static constexpr bool kSharesTail = kNumber == Number::kFloat16;

  WL_INLINE static constexpr u32 piece_bits(u32 piece) { return piece == 0 ? kTailBits : 16; }
};

template <Number kNumber>
struct FloatRow {
  using Format = FloatFormat<kNumber>;

  Lanes words[Format::kBytes /
              2];  // As they lie in memory: a pair, or each side's leading word first.

  [[nodiscard]] WL_DEVICE Lanes leading(u32 side) const {
    if constexpr (Format::kPaired) return side == 0 ? words[0] & 0xFFFFU : words[0] >> 16;
    return words[side];
  }
  [[nodiscard]] WL_DEVICE Lanes trailing(u32 side) const {
    if constexpr (Format::kDouble) return words[2 + side];
    return 0U;
  }

  /// Of a 16-bit float, only the low half of `leading` counts.
  WL_DEVICE static FloatRow of(const Lanes (&leading)[2], const Lanes (&trailing)[2]) {
    if constexpr (Format::kPaired) {
      return {{(leading[0] & 0xFFFFU) | (leading[1] << 16)}};
    } else if constexpr (Format::kDouble) {
      return {{leading[0], leading[1], trailing[0], trailing[1]}};
    } else {
      return {{leading[0], leading[1]}};
    }
  }

  /// Missing columns read as zero. With `whole`, there are none and the row is aligned.
  WL_DEVICE static FloatRow read(const std::byte* at, u32 columns, bool whole) {
    FloatRow row;
    if constexpr (Format::kPaired) {
      row.words[0] = whole ? load_lanes<u32>(at)
                           : load_lanes<u16>(at, lanes_on<true>(0, columns), 4) |
                                 (load_lanes<u16>(at + 2, lanes_on<true>(1, columns), 4) << 16);
    } else {
      WL_UNROLL
      for (u32 i = 0; i < Format::kBytes / 2; ++i) {
        const u32 count = whole ? kLanes : lanes_on<false>(i % 2, columns);
        row.words[i] = load_lanes<u32>(at + offset_of(i), count, Format::kBytes);
      }
    }
    return row;
  }

  WL_DEVICE void write(std::byte* at, u32 columns, bool whole) const {
    if constexpr (Format::kPaired) {
      if (whole) return store_lanes<u32>(at, words[0]);
      store_lanes<u16>(at, words[0], lanes_on<true>(0, columns), 4);
      store_lanes<u16>(at + 2, words[0] >> 16, lanes_on<true>(1, columns), 4);
    } else {
      WL_UNROLL
      for (u32 i = 0; i < Format::kBytes / 2; ++i) {
        const u32 count = whole ? kLanes : lanes_on<false>(i % 2, columns);
        store_lanes<u32>(at + offset_of(i), words[i], count, Format::kBytes);
      }
    }
  }

 private:
  WL_DEVICE static u32 offset_of(u32 i) {
    return i % 2 * kLanes * Format::kBytes + (Format::kDouble && i < 2 ? 4 : 0);
  }
};

/// Calls use(row, columns) on `count` rows, from row `first` in steps of `step`, while it returns
/// true. With kWhole, TileRows::is_whole() holds.
template <Number kNumber, bool kWhole, class Use>
WL_DEVICE bool each_row(const TileRows& rows, u32 first, int step, u32 count, Use use) {
  using Row = FloatRow<kNumber>;
  constexpr u32 kRowBytes = kTileColumns * FloatFormat<kNumber>::kBytes;
  constexpr u32 kBatch = kBytesAhead * kLanes / kRowBytes / (kWhole ? 1 : 2);
  const bool aligned = rows.is_aligned();
  const auto pitch = static_cast<std::int64_t>(rows.pitch()) * step;
  const std::byte* at = rows.row(first);
  const auto columns = [&](u32 i) {
    return kWhole ? kTileColumns : rows.tile.columns_in(first + i * step);
  };
  const auto read = [&](u32 i) {
    return Row::read(at + i * pitch, columns(i), kWhole || (aligned && columns(i) == kTileColumns));
  };
  u32 i = 0;
  if constexpr (kBatch > 0) {
    Row next[kBatch];
    const auto fetch = [&](u32 from) {
      if (from + kBatch > count) return;
      WL_UNROLL
      for (u32 k = 0; k < kBatch; ++k) next[k] = read(from + k);
    };
    fetch(0);
    for (; i + kBatch <= count; i += kBatch) {
      Row batch[kBatch];
      WL_UNROLL
      for (u32 k = 0; k < kBatch; ++k) batch[k] = next[k];
      fetch(i + kBatch);
      bool going = true;
      WL_UNROLL
      for (u32 k = 0; k < kBatch; ++k) going = use(batch[k], columns(i + k));
      if (!going) return false;
    }
  }
  for (; i < count; ++i) {
    prefetch(at + lesser(i + 12, count - 1) * pitch, kRowBytes);
    if (!use(read(i), columns(i))) return false;
  }
  return true;
}

}  // namespace widelane::WL_LEVEL
