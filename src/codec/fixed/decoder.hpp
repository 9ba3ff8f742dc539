// Decodes a `fixed` chunk. Any bytes are a valid chunk.
#pragma once

#include "codec/fixed/arithmetic.hpp"
#include "codec/fixed/block.hpp"
#include "codec/fixed/tables.hpp"
#include "format/fixed_chunk.hpp"
#include "format/layout.hpp"

namespace widelane::WL_LEVEL {

/// Reads the means and gains of this thread's columns from the chunk.
template <class Float>
WL_DEVICE void read_channels(const std::byte* chunk, const FixedChunk& parts,
                             Fragment<float>& means, Fragment<float>& gains) {
  using Bits = typename Float::Bits;
  const bool stored = parts.scales > 0;
  WL_EACH_IN_FRAGMENT (i) {
    const u32 column = column_of(i);
    means[i] = stored ? Float::widen(load<Bits>(chunk + column * sizeof(Bits))) : 0.0F;
    gains[i] = fixed::signed_gain(stored ? load<u8>(chunk + parts.gains + column) : 0, column);
  }
}

template <class Float, bool kWhole>
WL_DEVICE void decode_fixed_rows(const Layout& layout, const Tile& tile, const std::byte* chunk,
                                 const float* levels, std::byte* numbers) {
  using namespace fixed;
  using Bits = typename Float::Bits;
  const u32 bits = layout.bits;
  const auto nan = static_cast<Bits>(layout.nan);
  const FixedChunk parts = FixedChunk::of(layout.tiling, sizeof(Bits), bits);
  Fragment<float> means;
  Fragment<float> gains;
  read_channels<Float>(chunk, parts, means, gains);

  for (u32 first = 0; first < tile.rows; first += rows_at_once()) {
    const u32 row = lesser(first + row_slot(), tile.rows - 1);
    const u32 entry = load<u16>(chunk + parts.scales + 2 * row);
    const bool marks_nan = (entry & kRowMarksNan) != 0;
    const bool centred = (entry & kRowUncentred) == 0;
    const float* table = levels + (marks_nan ? 1U << bits : 0);
    Fragment<u32> codes;
    Fragment<float> values;
    Fragment<Bits> out;
    get_codes(chunk + parts.codes_of(row), bits, codes);
    WL_EACH_IN_FRAGMENT (i) values[i] = table[static_cast<int>(codes[i])];
    rotate(values);
    WL_EACH_IN_FRAGMENT (i) {
      out[i] =
          saturate<Float>(restore(values[i], gains[i], scale_of(entry), centred ? means[i] : 0));
    }
    if (const u32 rank = (entry & kRowScaleMask) - kRowFirstExact; rank <= kRowScaleMask) {
      WL_EACH_IN_FRAGMENT (i)
        out[i] = rank < parts.exact_rows
                     ? load<Bits>(chunk + parts.exact_byte(row, rank, column_of(i) * sizeof(Bits)))
                     : nan;
    } else if (marks_nan) {
      WL_EACH_IN_FRAGMENT (i) out[i] = (codes[i] & 1) != 0 ? nan : out[i];
    }
    if (row == first + row_slot()) {
      write_fragment<kWhole>(numbers + row * tile.stride * sizeof(Bits), tile.columns_in(row), out);
    }
  }
}

template <class Float>
WL_DEVICE void decode_fixed_tile(const Layout& layout, const Tile& tile, const std::byte* chunk,
                                 const float* levels, std::byte* numbers) {
  if (is_whole(tile, numbers, layout.number_bytes))
    return decode_fixed_rows<Float, true>(layout, tile, chunk, levels, numbers);
  decode_fixed_rows<Float, false>(layout, tile, chunk, levels, numbers);
}

}  // namespace widelane::WL_LEVEL
