// Decodes one part of a tile of floats. A lane's bitstream holds its two numbers of each row in
// order. Each is a prefix code, the remaining bits of the head, and the tail. In a sparse tile a
// mark precedes every four rows, and the zeros that it flags are stored as at most a sign bit.
#pragma once

#include "codec/lossless/float_model.hpp"
#include "codec/lossless/open_bitstreams.hpp"
#include "codec/lossless/plain_tile.hpp"

namespace widelane::WL_LEVEL {

template <Number kNumber>
class FloatDecoder {
 public:
  /// `words` is the chunk in the byte order that BitstreamReader needs. The kOverrunBytes after it
  /// must be readable.
  WL_DEVICE FloatDecoder(const lossless::DecodingTables<kNumber>& tables, const std::byte* chunk,
                         const std::byte* words, u32 length)
      : entries_(tables.entries), chunk_(chunk), words_(words), length_(length) {}

  /// Decodes part `index` of the tile. It is safe on any bytes, and returns false if they break the
  /// format's rules. Even an empty tile has a part 0.
  WL_DEVICE bool decode(const TileRows& tile, u32 index) const {
    using namespace lossless;
    const TileRows part = part_of<kNumber>(tile, index);
    if (length_ == tile.stored_bytes()) {
      read_stored(part, chunk_ + index * Format::kPartRows * tile.tile.columns * Format::kBytes);
      return true;
    }
    if (length_ == 0 || length_ > tile.stored_bytes()) return false;
    const auto head = load<FloatHead>(chunk_);
    if (head.mode == FloatMode::kConstant) {
      fill_tile(part, load<u64>(chunk_ + sizeof head));
      return length_ == sizeof(Quad);
    }
    const u32 parts = parts_in<kNumber>(tile);
    if (head.mode > FloatMode::kSparse || head.dropped > Format::kMostDropped ||
        head.zero_bits > 1 || !head.fits(parts, length_)) {
      return false;
    }
    return read_bitstreams(head, words_, length_, parts, index,
                           [&](BitstreamReader& bitstreams, const Lanes& lengths) WL_LAMBDA {
                             const FloatModel<kNumber> model{head,
                                                             load_lanes<u32>(chunk_ + kShapesAt)};
                             const Mask raw = lengths == raw_bits<kNumber>(part, head.dropped);
                             if (model.is_plain(part)) {
                               decode<true>(part, model, raw, bitstreams);
                             } else {
                               decode<false>(part, model, raw, bitstreams);
                             }
                           });
  }

 private:
  using Format = FloatFormat<kNumber>;
  using Row = FloatRow<kNumber>;
  using Tables = lossless::DecodingTables<kNumber>;
  using Table = LaneTable<typename Tables::Entry>;

  // Handles rows with fewer than 64 columns: a missing column is skipped as if it were a flagged
  // zero with no sign bit.
  struct Gaps {
    Lanes marks = 0U;
    Lanes zero_bits[2];

    WL_DEVICE Gaps(u32 columns, u32 signs) {
      WL_UNROLL
      for (u32 side = 0; side < 2; ++side) {
        marks = marks | select(Row::present(side, columns), 0U, 0x80U >> side);
        zero_bits[side] = select(Row::present(side, columns), signs, 0U);
      }
    }
  };

  template <bool kPlain>
  WL_DEVICE void decode(const TileRows& part, const FloatModel<kNumber>& model, const Mask& raw,
                        BitstreamReader& bitstreams) const {
    constexpr u32 kBatch = kPlain ? kWholeBatch<kNumber> : lossless::kMarkedRows;
    const Table tables[2] = {{entries_, model.table(0, raw) << lossless::kCodeBits},
                             {entries_, model.table(1, raw) << lossless::kCodeBits}};
    const bool aligned = part.is_aligned();
    const u64 pitch = part.pitch();
    std::byte* at = part.numbers;
    u32 columns = kPlain ? kTileColumns : part.tile.columns;
    Gaps gaps(columns, model.head.zero_bits);
    for (u32 first = 0; first < part.tile.rows; first += kBatch) {
      const Lanes marks = !kPlain && model.is_sparse() ? take_marks(!raw, bitstreams) : 0U;
      WL_UNROLL_ON_GPU
      for (u32 k = 0; k < kBatch; ++k, at += pitch) {
        if (!kPlain && first + k + 1 >= part.tile.rows) {
          if (first + k == part.tile.rows) return;
          columns = part.tile.last_columns;
          gaps = Gaps(columns, model.head.zero_bits);
        }
        take_row<kPlain>(model, tables, gaps, (marks << 2 * k) | gaps.marks, bitstreams)
            .write(at, columns, kPlain || (aligned && columns == kTileColumns));
      }
    }
  }

  WL_DEVICE static Lanes take_marks(const Mask& marking, BitstreamReader& bitstreams) {
    const Lanes next = bitstreams.peek();
    const Mask alike = next >= 1U << 31;
    bitstreams.skip(select(marking, select(alike, 2U, 9U), 0U));
    return select(marking, select(alike, shift_signed(next << 1, 31), next >> 23), 0U);
  }

  template <bool kPlain>
  WL_DEVICE static Row take_row(const FloatModel<kNumber>& model, const Table (&tables)[2],
                                const Gaps& gaps, const Lanes& marks, BitstreamReader& bitstreams) {
    const Lanes windows[2] = {model.window(0), model.window(1)};
    Lanes heads[2];
    Lanes pieces[2][3];
    WL_UNROLL
    for (u32 side = 0; side < 2; ++side) {
      const Lanes entry = tables[side].by_code(bitstreams.ahead());
      Mask coded = all_lanes();
      if constexpr (kPlain) {
        heads[side] = bitstreams.take_head<Tables::kShift>(entry, windows[side]);
      } else {
        const Lanes base = lossless::head_base<Tables::kShift>(entry, windows[side]);
        const u32 unread = lossless::kAheadBits + model.dropped_in_head();
        const Lanes bits = top_bits(bitstreams.peek(), entry) & (~0U << unread);
        coded = (marks & (0x80U >> side)) == 0U;
        heads[side] = select(coded, bits * (0x10000U >> lossless::kAheadBits) + base,
                             bitstreams.peek() & (u32{model.head.zero_bits} << 31));
        bitstreams.skip(
            select(coded, (entry & lossless::kCountMask) - unread, gaps.zero_bits[side]));
      }
      WL_UNROLL
      for (u32 piece = 0; piece != Format::kPieces; ++piece) {
        const u32 dropped = model.dropped_in(piece);
        pieces[side][piece] = select(coded, (bitstreams.peek() >> 16) & (~0U << dropped), 0U);
        bitstreams.skip(select(coded, 16 - dropped, 0U));
      }
    }
    return Row::of(heads, pieces);
  }

  const typename Tables::Entry* entries_;
  const std::byte* chunk_;
  const std::byte* words_;
  u32 length_;
};

}  // namespace widelane::WL_LEVEL
