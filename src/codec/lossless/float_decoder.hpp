// Decodes a tile of floats, a row at a time. For each side: whether it is zero (in a sparse tile),
// then its symbol with six more bits of mantissa. Then both sides' escapes, then both sides' tails.
#pragma once

#include "codec/lossless/chunk.hpp"
#include "codec/lossless/float_model.hpp"

namespace widelane::WL_LEVEL {

template <Number kNumber>
class FloatDecoder {
 public:
  WL_DEVICE explicit FloatDecoder(const u32* slots) : slots_(slots) {}

  /// False if the head is not that of a chunk of floats.
  WL_DEVICE bool decode(const std::byte* chunk, const ChunkHead& head, RansDecoder& decoder,
                        const TileRows& rows) const {
    const bool sparse = head.mode == ChunkMode::kSparseFloats;
    if (!sparse && head.mode != ChunkMode::kFloats) return false;
    if (head.value != float_model_bytes(sparse)) return false;
    WL_UNROLL
    for (u32 piece = 0; piece != Format::kPieces; ++piece) {
      if (head.dropped[piece] > Format::piece_bits(piece)) return false;
    }
    const Lanes shapes = load_lanes<u32>(chunk + sizeof head);
    const Lanes zeros =
        sparse ? load_lanes<u16>(chunk + sizeof head + float_model_bytes(false)) : Lanes(0U);
    const Model models[2] = {Model::of(shapes & 0xFFFFU, zeros & 0xFFU),
                             Model::of(shapes >> 16, zeros >> 8)};
    if (!rows.is_whole()) {
      decode_rows<Rows::kAny>(head, models, decoder, rows);
    } else if (sparse) {
      decode_rows<Rows::kSparse>(head, models, decoder, rows);
    } else {
      decode_rows<Rows::kDense>(head, models, decoder, rows);
    }
    return true;
  }

 private:
  using Format = FloatFormat<kNumber>;
  using Row = FloatRow<kNumber>;
  using Model = ColumnModel<kNumber>;

  template <Rows kRows>
  WL_DEVICE void decode_rows(const ChunkHead& head, const Model (&models)[2], RansDecoder& decoder,
                             const TileRows& rows) const {
    constexpr bool kWhole = kRows != Rows::kAny;
    const bool aligned = rows.is_aligned();
    const u64 pitch = rows.pitch();
    std::byte* at = rows.numbers;
    const auto next_row = [&](u32 index) {
      const u32 columns = kWhole ? kTileColumns : rows.tile.columns_in(index);
      decode_row<kRows>(columns, head, models, decoder)
          .write(at, columns, kWhole || (aligned && columns == kTileColumns));
      at += pitch;
    };
    u32 index = 0;
    if constexpr (kRows == Rows::kDense && Format::kPieces == 0) {
      for (; index + 2 <= rows.tile.rows; index += 2) {  // Such a row has at most four steps.
        decoder.top_up();
        next_row(index);
        next_row(index + 1);
      }
    }
    for (; index < rows.tile.rows; ++index) {
      decoder.top_up();
      next_row(index);
    }
  }

  template <Rows kRows>
  WL_DEVICE Row decode_row(u32 columns, const ChunkHead& head, const Model (&models)[2],
                           RansDecoder& decoder) const {
    using namespace lossless;
    const bool sparse =
        kRows == Rows::kAny ? head.mode == ChunkMode::kSparseFloats : kRows == Rows::kSparse;
    Mask coded[2];
    Lanes entries[2];
    Lanes heads[2];
    Lanes zeros[2] = {0U, 0U};
    WL_UNROLL
    for (u32 side = 0; side < 2; ++side) {
      const Model& model = models[side];
      coded[side] = kRows != Rows::kAny ? all_lanes()
                                        : lane_index() < lanes_on<Format::kPaired>(side, columns);
      if (sparse) {
        const Lanes slot = decoder.peek(kPrecision);
        const Mask zero = slot < model.zero_slots;
        const Mask negative = slot < model.negative_slots;
        const Lanes first =
            select(zero, select(negative, 0U, model.negative_slots), model.zero_slots);
        const Lanes end =
            select(zero, select(negative, model.negative_slots, model.zero_slots), kSlots);
        decoder.take_symbol(coded[side], kPrecision, end - first, slot - first);
        zeros[side] = select(negative, Format::kSign, 0U);
        coded[side] = coded[side] & !zero;
      }
      const Lanes entry =
          gather(slots_, model.table * kSlots + decoder.peek(kPrecision, kPlainBits));
      heads[side] = (place_symbol(entry) | decoder.peek(kPlainBits)) + model.window;
      entries[side] = select(coded[side], entry, 0U);
      decoder.take_symbol(coded[side], 16, entry & (kSlots - 1), entry >> 22);
    }
    if (any(((entries[0] | entries[1]) & kSlotEscapes) != 0U)) {
      WL_UNROLL
      for (u32 side = 0; side < 2; ++side) {
        const Mask escaped = (entries[side] & kSlotEscapes) != 0U;
        const Lanes top = decoder.take_bits(escaped, Format::kHeadBits - kPlainBits);
        heads[side] = select(
            escaped, (top << kPlainBits) | (heads[side] & ((1U << kPlainBits) - 1)), heads[side]);
      }
    }
    if (Format::kDouble) decoder.top_up();
    if (Format::kSharesTail && !sparse) {
      const u32 count = Format::kTailBits - head.dropped[0];
      const Lanes tails = count == 0 ? Lanes(0U) : decoder.take_bits(coded[0], 2 * count);
      return Row::of(
          {(heads[0] << Format::kTailBits) | ((tails & ((1U << count) - 1)) << head.dropped[0]),
           (heads[1] << Format::kTailBits) | ((tails >> count) << head.dropped[0])},
          {0U, 0U});
    }
    Lanes leading[2];
    Lanes trailing[2] = {0U, 0U};
    WL_UNROLL
    for (u32 side = 0; side < 2; ++side) {
      leading[side] = heads[side] << Format::kTailBits;
      WL_UNROLL
      for (u32 piece = 0; piece != Format::kPieces; ++piece) {
        const u32 count = Format::piece_bits(piece) - head.dropped[piece];
        if (count == 0) continue;
        const Lanes bits = decoder.take_bits(coded[side], count) << head.dropped[piece];
        if (piece == 0) leading[side] = leading[side] | bits;
        if (piece > 0) trailing[side] = trailing[side] | (bits << (piece == 1 ? 16 : 0));
      }
      leading[side] = select(coded[side], leading[side], zeros[side]);
      trailing[side] = select(coded[side], trailing[side], 0U);
    }
    return Row::of(leading, trailing);
  }

  // An entry's sign and half-octave, where a head has them.
  WL_DEVICE static Lanes place_symbol(const Lanes& entry) {
    if constexpr (Format::kHeadBits == 16) return (entry >> 6) & 0x87C0U;
    return ((entry >> 6) & 0x7C0U) | (((entry >> 21) & 1U) << (Format::kHeadBits - 1));
  }

  const u32* slots_;
};

}  // namespace widelane::WL_LEVEL
