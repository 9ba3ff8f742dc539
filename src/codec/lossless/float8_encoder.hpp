// Counts and writes the bytes of one part of a tile of 8-bit floats. A lane's bitstream has the
// codes of its bytes in order.
#pragma once

#include "codec/lossless/float8_code.hpp"

namespace widelane::WL_LEVEL {

/// An entry is a value's bits << 16, plus their count. The second half is for raw bitstreams.
struct Float8EncodingTable {
  u32 entries[2 * float8::kValues];

  WL_DEVICE void build(const Float8Code& code) {
    Lanes codes[Float8Code::kOwnValues];
    u32 next = 0;
    code.number(codes, [&](u32 /*bits*/, u32 count) WL_LAMBDA {
      const u32 first = 2 * next;
      next = first + count;
      return first;
    });
    WL_UNROLL
    for (u32 k = 0; k < Float8Code::kOwnValues; ++k) {
      const Lanes value = Float8Code::value(k);
      const Lanes escaped = ((value | float8::kEscape) << 16) | float8::kEscapedBits;
      scatter(entries, value,
              select(code.length(k) == 0U, escaped, (codes[k] << 16) | code.length(k)));
      scatter(entries, value + float8::kValues, (value << 16) | 8U);
    }
  }
};

/// Reads a row of a part. Bytes past the part's end are zero.
template <bool kWhole>
WL_DEVICE Lanes read_byte_row(const ByteRun& part, u32 row) {
  const std::byte* at = part.data + row * float8::kRowBytes;
  if constexpr (kWhole) return load_lanes<u32>(at);
  Lanes word = 0U;
  WL_UNROLL
  for (u32 k = 0; k < 4; ++k)
    word = word | (load_lanes<u8>(at + k, part.lanes_with(row, k), 4) << 8 * k);
  return word;
}

/// Adds part `index` to its tile's histogram. In a large tile it counts only a quarter of the rows,
/// with a stride that does not alias with a matrix's width. A value that it misses is escaped.
WL_DEVICE void count_bytes(const ByteRun& part, u32 index, u32 tile_bytes, u32* counts) {
  const bool samples = tile_bytes > 2 * float8::kPartBytes;
  const bool whole = part.is_whole();
  for (u32 step = 0; step < (samples ? float8::kPartRows / 4 : float8::kPartRows); ++step) {
    const u32 row = (13 * step + 5 * index) % float8::kPartRows;
    if (row >= part.rows()) continue;
    const Lanes word = whole ? read_byte_row<true>(part, row) : read_byte_row<false>(part, row);
    WL_UNROLL
    for (u32 k = 0; k < 4; ++k)
      tally(counts, (word >> 8 * k) & 0xFFU, whole ? kLanes : part.lanes_with(row, k));
  }
}

/// Whether the histogram has only this value. The tile is then likely to be constant.
WL_DEVICE bool has_counted_only(u32 value, const u32* counts) {
  Lanes total = 0U;
  WL_UNROLL
  for (u32 first = 0; first < float8::kValues; first += kLanes)
    total = total + load_lanes<u32>(reinterpret_cast<const std::byte*>(counts + first));
  return sum_across(total) == counts[value];
}

WL_DEVICE bool holds_only(u32 value, const ByteRun& part) {
  Lanes differences = 0U;
  for (u32 at = 0; at < part.size; at += kLanes) {
    const u32 count = lesser(part.size - at, +kLanes);
    differences = differences |
                  select(lane_index() < count, load_lanes<u8>(part.data + at, count) ^ value, 0U);
  }
  return or_across(differences) == 0;
}

class Float8Encoder {
 public:
  WL_DEVICE explicit Float8Encoder(const Float8EncodingTable& table) : entries_(table.entries) {}

  /// As FloatEncoder::encode(). Lanes are independent, so a second pass is always the last.
  template <class Refetch>
  WL_DEVICE Lanes encode(ByteRun part, BitstreamWriter& bitstreams, Refetch refetch) const {
    const Lanes limit = part.raw_bits();
    for (Mask raw = limit == 0U;; part = refetch()) {
      const Lanes lengths = part.is_whole() ? encode<true>(part, raw, bitstreams)
                                            : encode<false>(part, raw, bitstreams);
      const Mask grown = (lengths >= limit) & !raw;
      if (!any(grown)) return lengths;
      raw = raw | grown;
    }
  }

 private:
  template <bool kWhole>
  WL_DEVICE Lanes encode(const ByteRun& part, const Mask& raw, BitstreamWriter& bitstreams) const {
    constexpr u32 kLookUps = kLoadsAhead ? 2 : 1;
    const LaneTable<u32> table(entries_, select(raw, float8::kValues, 0U));
    bitstreams.restart();
    for (u32 first = 0; first < part.rows(); first += float8::kBatchRows) {
      Lanes batch[float8::kBatchRows];
      WL_UNROLL
      for (u32 row = 0; row < float8::kBatchRows; ++row)
        batch[row] = read_byte_row<kWhole>(part, first + row);
      bitstreams.allow((first + float8::kBatchRows) * 32);
      WL_UNROLL_ON_GPU
      for (u32 row = 0; row < float8::kBatchRows; row += kLookUps) {
        // Entries are loaded in advance, because nvcc will not move a load above a store.
        Lanes entries[4 * kLookUps];
        WL_UNROLL
        for (u32 k = 0; k < 4 * kLookUps; ++k) {
          entries[k] = table[byte_of(batch[row + k / 4], k % 4)];
          if constexpr (!kWhole) {
            const Mask present = lane_index() < part.lanes_with(first + row + k / 4, k % 4);
            entries[k] = select(present, entries[k], 0U);
          }
        }
        WL_UNROLL
        for (u32 k = 0; k < 4 * kLookUps; k += 2) {
          const Lanes bits = drop_top(entries[k] >> 16, entries[k + 1]) + (entries[k + 1] >> 16);
          bitstreams.put_entry(bits, entries[k] + entries[k + 1]);
        }
      }
    }
    return bitstreams.finish();
  }

  const u32* entries_;
};

}  // namespace widelane::WL_LEVEL
