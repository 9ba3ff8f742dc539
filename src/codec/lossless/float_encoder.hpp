// Encodes a tile of floats: float_decoder.hpp's steps, backwards.
#pragma once

#include "codec/lossless/chunk.hpp"
#include "codec/lossless/float_model.hpp"

namespace widelane::WL_LEVEL {

template <Number kNumber>
class FloatEncoder {
 public:
  WL_DEVICE explicit FloatEncoder(const Code* codes) : codes_(codes) {}

  /// Returns the chunk's length, or kGaveUp.
  WL_DEVICE u32 encode(const TileRows& rows, std::byte* chunk) const {
    return rows.is_whole() ? encode<true>(rows, chunk) : encode<false>(rows, chunk);
  }

 private:
  using Format = FloatFormat<kNumber>;
  using Row = FloatRow<kNumber>;
  using Model = ColumnModel<kNumber>;

  // The bits in which some number differs from the tile's first.
  struct Variety {
    u64 first;
    Lanes leading = 0U;
    Lanes trailing = 0U;

    WL_DEVICE explicit Variety(const std::byte* number)
        : first(Format::kDouble   ? load<u64>(number)
                : Format::kPaired ? load<u16>(number)
                                  : load<u32>(number)) {}

    WL_DEVICE void add(const Mask& present, const Row& row, u32 side) {
      const auto word = static_cast<u32>(Format::kDouble ? first >> 32 : first);
      leading = leading | select(present, row.leading(side) ^ word, 0U);
      if (Format::kDouble) {
        trailing = trailing | select(present, row.trailing(side) ^ static_cast<u32>(first), 0U);
      }
    }
    [[nodiscard]] WL_DEVICE u64 bits() const {
      return Format::kDouble ? u64{or_across(leading)} << 32 | or_across(trailing)
                             : or_across(leading);
    }
  };

  template <bool kWhole>
  WL_DEVICE static Mask present(u32 side, u32 columns) {
    return kWhole ? all_lanes() : lane_index() < lanes_on<Format::kPaired>(side, columns);
  }

  WL_DEVICE static u32 dropped_bits(u64 ones, u32 piece) {
    const auto bits = static_cast<u32>(ones >> (Format::kDouble ? 32 - 16 * piece : 0));
    u32 dropped = 0;
    while (dropped < Format::piece_bits(piece) && (bits >> dropped & 1) == 0) ++dropped;
    return dropped;
  }

  template <bool kWhole>
  WL_DEVICE u32 encode(const TileRows& rows, std::byte* chunk) const {
    const u32 step = rows.tile.rows / 128 | 1;  // Odd, so that no even period hides in the sample.
    ColumnSample<kNumber> samples[2];
    Variety variety(rows.numbers);
    each_row<kNumber, kWhole>(rows, step / 2, static_cast<int>(step), rows.tile.rows / step,
                              [&](const Row& row, u32 columns) {
                                WL_UNROLL
                                for (u32 side = 0; side < 2; ++side) {
                                  samples[side].add(present<kWhole>(side, columns),
                                                    row.leading(side), row.trailing(side));
                                  variety.add(present<kWhole>(side, columns), row, side);
                                }
                                return true;
                              });

    // What the sample suggests is constant must be checked on every row.
    u64 varying = variety.bits();
    bool suspect = varying == 0;
    for (u32 piece = 0; piece != Format::kPieces; ++piece) {
      suspect = suspect || dropped_bits(varying | variety.first, piece) > 0;
    }
    if (suspect) {
      each_row<kNumber, kWhole>(rows, 0, 1, rows.tile.rows, [&](const Row& row, u32 columns) {
        variety.add(present<kWhole>(0, columns), row, 0);
        variety.add(present<kWhole>(1, columns), row, 1);
        return true;
      });
      varying = variety.bits();
      if (varying == 0) return write_constant_chunk(chunk, variety.first);
    }

    const bool sparse = any(samples[0].zeros() + samples[1].zeros() >= 4U);
    ChunkHead head{
        sparse ? ChunkMode::kSparseFloats : ChunkMode::kFloats, {}, 0, float_model_bytes(sparse)};
    WL_UNROLL
    for (u32 piece = 0; piece != Format::kPieces; ++piece) {
      head.dropped[piece] = static_cast<u8>(dropped_bits(varying | variety.first, piece));
    }
    const Lanes shapes[2] = {samples[0].choose_shape(), samples[1].choose_shape()};
    Lanes zeros[2] = {0U, 0U};
    store_lanes<u32>(chunk + sizeof head, shapes[0] | (shapes[1] << 16));
    if (sparse) {
      zeros[0] = samples[0].choose_zeros();
      zeros[1] = samples[1].choose_zeros();
      store_lanes<u16>(chunk + sizeof head + float_model_bytes(false), zeros[0] | (zeros[1] << 8));
    }
    const Model models[2] = {Model::of(shapes[0], zeros[0]), Model::of(shapes[1], zeros[1])};
    if constexpr (kWhole) {
      return sparse ? encode_rows<Rows::kSparse>(rows, head, models, chunk)
                    : encode_rows<Rows::kDense>(rows, head, models, chunk);
    } else {
      return encode_rows<Rows::kAny>(rows, head, models, chunk);
    }
  }

  template <Rows kRows>
  WL_DEVICE u32 encode_rows(const TileRows& rows, const ChunkHead& head, const Model (&models)[2],
                            std::byte* chunk) const {
    RansEncoder encoder(chunk + head.words_at());
    const u32 most_words = rows.stored_bytes() / 2;
    const bool fits = each_row<kNumber, kRows != Rows::kAny>(
        rows, rows.tile.rows - 1, -1, rows.tile.rows, [&](const Row& row, u32 columns) {
          encode_row<kRows>(row, columns, head, models, encoder);
          return encoder.words() < most_words;
        });
    return fits ? close_chunk(chunk, head, encoder) : kGaveUp;
  }

  template <Rows kRows>
  WL_DEVICE void encode_row(const Row& row, u32 columns, const ChunkHead& head,
                            const Model (&models)[2], RansEncoder& encoder) const {
    using namespace lossless;
    constexpr u32 kTopBits = Format::kHeadBits - kPlainBits;
    constexpr bool kWhole = kRows != Rows::kAny;
    const bool sparse = kWhole ? kRows == Rows::kSparse : head.mode == ChunkMode::kSparseFloats;
    Lanes heads[2];
    Codes codes[2];
    Mask coded[2];
    Mask negative_zero[2] = {};
    WL_UNROLL
    for (u32 side = 0; side < 2; ++side) {
      heads[side] = row.leading(side) >> Format::kTailBits;
      const Lanes distance = (heads[side] - models[side].window) >> kPlainBits;
      const Lanes step = distance & ((1U << (kTopBits - 1)) - 1);
      const Lanes symbol =
          select(step < kEscape, step, kEscape) + ((distance >> (kTopBits - 6)) & 32U);
      codes[side] = look_up(codes_, models[side].table * kSymbols + symbol);
      coded[side] = present<kWhole>(side, columns);
      if (sparse) {
        const Mask bare = row.trailing(side) == 0U;
        negative_zero[side] =
            bare & (row.leading(side) == Format::kSign) & (models[side].negative_slots != 0U);
        coded[side] = coded[side] & !(negative_zero[side] | (bare & (row.leading(side) == 0U)));
      }
    }
    if (!Format::kSharesTail || sparse) {
      encode_tail(row, 1, coded[1], head, encoder);
      encode_tail(row, 0, coded[0], head, encoder);
    } else if (const u32 count = Format::kTailBits - head.dropped[0]; count > 0) {
      const auto tail = [&](u32 side) {
        return (row.leading(side) >> head.dropped[0]) & ((1U << count) - 1);
      };
      encoder.put_bits(coded[0], tail(0) | (tail(1) << count), 2 * count);
    }
    if (any(((codes[0].packed | codes[1].packed) & kCodeEscapes) != 0U)) {
      WL_UNROLL
      for (int side = 1; side >= 0; --side) {
        encoder.put_bits(coded[side] & ((codes[side].packed & kCodeEscapes) != 0U),
                         heads[side] >> kPlainBits, kTopBits);
      }
    }
    WL_UNROLL
    for (int side = 1; side >= 0; --side) {
      encoder.put_code<kPrecision>(coded[side], codes[side],
                                   heads[side] & ((1U << kPlainBits) - 1));
      if (!sparse) continue;
      const Model& model = models[side];
      const Mask other = coded[side] | !present<kWhole>(side, columns);
      const Lanes first =
          select(other, model.zero_slots, select(negative_zero[side], 0U, model.negative_slots));
      const Lanes end = select(other, kSlots,
                               select(negative_zero[side], model.negative_slots, model.zero_slots));
      encoder.put_symbol<kPrecision>(present<kWhole>(side, columns), first, end - first);
    }
  }

  WL_DEVICE static void encode_tail(const Row& row, u32 side, const Mask& coded,
                                    const ChunkHead& head, RansEncoder& encoder) {
    WL_UNROLL
    for (int piece = int{Format::kPieces} - 1; piece >= 0; --piece) {
      const u32 count = Format::piece_bits(piece) - head.dropped[piece];
      if (count == 0) continue;
      const Lanes word =
          piece == 0 ? row.leading(side) : row.trailing(side) >> (piece == 1 ? 16 : 0);
      encoder.put_bits(coded, (word >> head.dropped[piece]) & ((1U << count) - 1), count);
    }
  }

  const Code* codes_;
};

}  // namespace widelane::WL_LEVEL
