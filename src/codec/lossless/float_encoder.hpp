// Writes the bitstreams of one part of a tile of floats. float_decoder.hpp describes their
// contents.
#pragma once

#include "codec/lossless/bitstreams.hpp"
#include "codec/lossless/float_model.hpp"

namespace widelane::WL_LEVEL {

template <Number kNumber>
class FloatEncoder {
 public:
  WL_DEVICE FloatEncoder(const lossless::EncodingTables& tables, const FloatModel<kNumber>& model)
      : entries_(tables.entries), model_(model) {}

  /// Returns the bitstreams' lengths. If one is no shorter than its numbers, the part is coded
  /// again with that bitstream raw. The rows then come from `refetch`, because on a GPU the
  /// bitstreams overwrite them.
  template <class Refetch>
  WL_DEVICE Lanes encode(TileRows part, BitstreamWriter& bitstreams, Refetch refetch) const {
    const Lanes limit = raw_bits<kNumber>(part, model_.head.dropped);
    Mask raw = limit == 0U;
    if (model_.is_plain(part)) {
      const Lanes lengths = encode<true>(part, raw, bitstreams);
      raw = lengths >= limit;
      if (!any(raw)) return lengths;
      part = refetch();
    }
    for (;; part = refetch()) {
      const Lanes lengths = encode<false>(part, raw, bitstreams);
      const Mask grown = (lengths >= limit) & !raw;
      if (!any(grown)) return lengths;
      raw = raw | grown;
    }
  }

 private:
  using Format = FloatFormat<kNumber>;
  using Row = FloatRow<kNumber>;
  /// Table entries are loaded for this many rows in advance, because nvcc will not move a load
  /// above the bitstream's stores.
  static constexpr u32 kLookUps = kLoadsAhead ? 4 : 1;

  template <bool kPlain>
  WL_DEVICE Lanes encode(const TileRows& part, const Mask& raw, BitstreamWriter& bitstreams) const {
    constexpr u32 kBatch = kPlain ? kWholeBatch<kNumber> : lossless::kMarkedRows;
    const LaneTable<u32> tables[2] = {{entries_, model_.table(0, raw) * (2 * lossless::kCells)},
                                      {entries_, model_.table(1, raw) * (2 * lossless::kCells)}};
    const Lanes windows[2] = {model_.window(0), model_.window(1)};
    bitstreams.restart();
    for (u32 row = 0; row < part.tile.rows; row += kBatch) {
      Row batch[kBatch];
      u32 columns[kBatch];
      WL_UNROLL
      for (u32 k = 0; k < kBatch; ++k)
        batch[k] = read_row<kNumber, kPlain>(part, row + k, columns[k]);
      bitstreams.allow((row + kBatch) * Format::kBytes * 16);
      const Lanes marks = !kPlain && model_.is_sparse() ? mark_zeros(batch, !raw, bitstreams) : 0U;
      WL_UNROLL_ON_GPU
      for (u32 first = 0; first < kBatch; first += kLookUps) {
        Lanes distances[2 * kLookUps];
        Lanes entries[2 * kLookUps];
        WL_UNROLL
        for (u32 at = 0; at < 2 * kLookUps; ++at) {
          distances[at] = batch[first + at / 2].leading(at % 2) - windows[at % 2];
          entries[at] = tables[at % 2][index_of(distances[at])];
        }
        WL_UNROLL
        for (u32 at = 0; at < 2 * kLookUps; ++at) {
          const u32 k = first + at / 2;
          const Mask present = kPlain ? all_lanes() : Row::present(at % 2, columns[k]);
          const Mask marked = (marks & (0x80U >> (2 * first + at))) != 0U;
          put<kPlain>(batch[k], at % 2, distances[at], entries[at], present, marked, bitstreams);
        }
      }
    }
    return bitstreams.finish();
  }

  WL_DEVICE static Lanes index_of(const Lanes& distance) {
    const Lanes cell =
        least(opaque(distance + distance) >> (Format::kFineBits + 17), lossless::kCells - 1);
    return (cell << 1) | (distance >> 31);
  }

  WL_DEVICE Lanes mark_zeros(const Row* batch, const Mask& marking,
                             BitstreamWriter& bitstreams) const {
    Lanes marks = 0U;
    WL_UNROLL
    for (u32 at = 0; at < 2 * lossless::kMarkedRows; ++at)
      marks = marks |
              select(batch[at / 2].is_zero(at % 2, model_.head.zero_bits != 0), 0x80U >> at, 0U);
    const Mask alike = (marks == 0U) | (marks == 0xFFU);
    bitstreams.put(select(marking, select(alike, (marks & 1U) | 2U, marks), 0U),
                   select(marking, select(alike, 2U, 9U), 0U));
    return select(marking, marks, 0U);
  }

  template <bool kPlain>
  WL_DEVICE void put(const Row& row, u32 side, const Lanes& distance, const Lanes& entry,
                     const Mask& present, const Mask& marked, BitstreamWriter& bitstreams) const {
    const Lanes bits = (distance >> 16) + shift_signed(entry, 8);
    const Lanes count = entry & lossless::kCountMask;
    const Mask coded = kPlain ? all_lanes() : present & !marked;
    if constexpr (kPlain) {
      bitstreams.put_entry(bits, Format::kDouble ? count : entry);
    } else {
      const u32 dropped = model_.dropped_in_head();
      bitstreams.put(select(coded, bits >> dropped, row.leading(side) >> 31),
                     select(coded, count - dropped, select(present, model_.head.zero_bits, 0U)));
    }
    WL_UNROLL
    for (u32 piece = 0; piece != Format::kPieces; ++piece) {
      const u32 dropped = model_.dropped_in(piece);
      bitstreams.put(row.piece(side, piece) >> dropped, select(coded, 16 - dropped, 0U));
    }
  }

  const u32* entries_;
  FloatModel<kNumber> model_;
};

}  // namespace widelane::WL_LEVEL
