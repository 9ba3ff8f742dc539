// Encodes a `fixed` tile in three passes: the rows' sizes, the channels' statistics, and the codes.
// Values are first scaled by a power of two, so that no square overflows or vanishes.
#pragma once

#include <cmath>

#include "codec/fixed/decoder.hpp"

namespace widelane::WL_LEVEL {

/// Memory that a team shares.
struct FixedEncoding {
  /// The bits of each row's largest finite magnitude, with the sign bit set if any value is not
  /// finite.
  u32 sizes[kMaxTileRows];
  bool is_exact[kMaxTileRows];
  ColumnSums sums, squares;
  float pivots[kTileColumns], variances[kTileColumns];
  struct {
    u32 log_sizes, sized_rows, usual_rows, last_usual, variance, mean;
    u32 exact[FixedChunk::kMaxExactRows];
  } totals;
};

template <class Float, bool kWhole>
class FixedEncoder {
 public:
  WL_DEVICE FixedEncoder(const Layout& layout, const Tile& tile, const std::byte* numbers,
                         std::byte* chunk, FixedEncoding& room)
      : tile_(tile),
        parts_(FixedChunk::of(layout.tiling, sizeof(Bits), layout.bits)),
        bits_(layout.bits),
        numbers_(numbers),
        chunk_(chunk),
        room_(room) {}

  WL_DEVICE void encode(const u32* nearest) const {
    for (u32 at = thread_index() * sizeof(Quad); at < parts_.bytes;
         at += team_threads() * sizeof(Quad)) {
      store(chunk_ + at, Quad{});
    }
    if (thread_index() == 0) room_.totals = {};
    measure_rows();
    sync_team();
    const u32 limit = outlier_limit();
    keep_exact_rows(limit);
    if (by_channel()) model_channels(limit);
    code_rows(nearest);
  }

 private:
  using Bits = typename Float::Bits;

  // A power of two near a magnitude, and its inverse.
  struct Unit {
    float size, inverse;

    WL_DEVICE static Unit near(u32 magnitude) {
      const u32 exponent = lesser(greater(magnitude >> 23, 1U), 253U);
      return {bits_as<float>(exponent << 23), bits_as<float>((254 - exponent) << 23)};
    }
  };

  [[nodiscard]] WL_DEVICE bool by_channel() const { return parts_.scales > 0; }
  [[nodiscard]] WL_DEVICE std::byte* entry_of(u32 row) const {
    return chunk_ + parts_.scales + 2 * row;
  }
  [[nodiscard]] WL_DEVICE bool is_exact(u32 row) const { return room_.is_exact[row]; }
  [[nodiscard]] WL_DEVICE bool is_short(u32 row) const {
    return !kWhole && tile_.columns_in(row) != tile_.columns;
  }
  [[nodiscard]] WL_DEVICE const std::byte* row_at(u32 row) const {
    return numbers_ + row * tile_.stride * sizeof(Bits);
  }
  [[nodiscard]] WL_DEVICE static bool is_finite(float value) {
    return fixed::magnitude_of(value) < fixed::kInfinity;
  }

  // Calls use(row, is mine, values) on rows row_of(0) to row_of(count - 1), `at_once` at a time and
  // with the next already on their way. Threads that have no row left get the last one again.
  template <class RowOf, class Use>
  WL_DEVICE void each_of(u32 count, u32 at_once, RowOf row_of, Use use) const {
    Stored<Bits> next;
    const auto row_from = [&](u32 first) { return row_of(lesser(first + row_slot(), count - 1)); };
    const auto fetch = [&](u32 row) {
      read_share<kWhole>(row_at(row), tile_.columns_in(row), next);
    };
    if (count > 0) fetch(row_from(0));
    for (u32 first = 0; first < count; first += at_once) {
      Share<float> values;
      WL_EACH_IN_SHARE (i) values[i] = Float::widen(next.get(i));
      fetch(row_from(first + at_once));
      use(row_from(first), first + row_slot() < count, values);
    }
  }
  template <class Use>
  WL_DEVICE void each_row(Use use) const {
    each_of(tile_.rows, rows_at_once(), [](u32 row) { return row; }, use);
  }

  // A tall tile's statistics come from rows 0, 3, 4, 7 and so on.
  [[nodiscard]] WL_DEVICE u32 halves() const { return tile_.rows >= 384 ? 1 : 0; }
  [[nodiscard]] WL_DEVICE u32 sampled_rows() const { return tile_.rows >> halves(); }
  [[nodiscard]] WL_DEVICE u32 sampled_row(u32 k) const { return (k << halves()) + (k & halves()); }

  WL_DEVICE void measure_rows() const {
    each_row([&](u32 row, bool is_mine, const Share<float>& values) {
      u32 size = 0;
      WL_EACH_IN_SHARE (i) size = greater(size, fixed::magnitude_of(values[i]));
      size = max_of_row(size);
      if (in_any_row(size >= fixed::kInfinity)) {
        u32 finite = 0;
        WL_EACH_IN_SHARE (i)
          finite = greater(finite, is_finite(values[i]) ? fixed::magnitude_of(values[i]) : 0);
        size = max_of_row(finite) | (size >= fixed::kInfinity ? fixed::kSignBit : 0);
      }
      if (!is_mine || !leads_row()) return;
      room_.sizes[row] = size;
      room_.is_exact[row] = false;
    });
  }

  // Eight times the geometric mean of the sizes. Rows of zeros are often padding, and do not count.
  [[nodiscard]] WL_DEVICE u32 outlier_limit() const {
    u32 logs = 0;
    u32 rows = 0;
    for (u32 row = thread_index(); row < tile_.rows; row += team_threads()) {
      if (room_.sizes[row] - 1 >= fixed::kInfinity) continue;
      logs += room_.sizes[row] >> 15;
      ++rows;
    }
    add_up(room_.totals.log_sizes, logs);
    add_up(room_.totals.sized_rows, rows);
    sync_team();
    const u32 typical = room_.totals.log_sizes / greater(room_.totals.sized_rows, 1U) << 15;
    return lesser(typical + (3U << 23), fixed::kInfinity);
  }

  // Attention sinks are a sequence's first four rows in a KV cache, and huge rows anywhere in
  // hidden states. The first row comes first, then outliers, then the next three, then the largest.
  [[nodiscard]] WL_DEVICE u32 claim_of(u32 row, u32 limit) const {
    const u32 size = room_.sizes[row] & ~fixed::kSignBit;
    const bool leads = by_channel() && tile_.leads && row < 4;
    const u32 rank = leads && row == 0 ? 4 : size > limit ? 3 : leads ? 2 : 1;
    return rank << 29 | (rank == 2 ? 0 : size >> 11 << 9) | (kMaxTileRows - 1 - row);
  }

  WL_DEVICE void keep_exact_rows(u32 limit) const {
    const u32 count = lesser(parts_.exact_rows, tile_.rows);
    u32 claims[kMaxTileRows / kLeastTeam];
    WL_UNROLL_SHARE
    for (u32 k = 0; k < kMaxTileRows / kLeastTeam; ++k) {
      const u32 row = thread_index() + k * team_threads();
      claims[k] = row < tile_.rows ? claim_of(row, limit) : 0;
    }
    for (u32 rank = 0, taken = ~0U; rank < count; taken = room_.totals.exact[rank++]) {
      u32 best = 0;
      WL_UNROLL_SHARE
      for (const u32 claim : claims) best = greater(best, claim < taken ? claim : 0);
      raise_to(room_.totals.exact[rank], best);
      sync_team();
    }
    for (u32 rank = row_slot(); rank < count; rank += rows_at_once()) {
      const u32 row = kMaxTileRows - 1 - room_.totals.exact[rank] % kMaxTileRows;
      Stored<Bits> stored;
      read_share<kWhole>(row_at(row), tile_.columns_in(row), stored);
      WL_EACH_IN_SHARE (i)
        store(chunk_ + parts_.exact_byte(row, rank, column_of(i) * sizeof(Bits)), stored.get(i));
      if (!leads_row()) continue;
      store(entry_of(row), static_cast<u16>(fixed::kRowFirstExact + rank));
      room_.is_exact[row] = true;
    }
    sync_team();
  }

  [[nodiscard]] WL_DEVICE bool is_usual(u32 row, u32 limit) const {
    return room_.sizes[row] - 1 < limit && !is_exact(row) && !is_short(row);
  }

  // Writes the means and gains of the usual rows. With none of those, they stay 0 and 1.
  WL_DEVICE void model_channels(u32 limit) const {
    u32 rows = 0;
    u32 last = 0;
    for (u32 k = thread_index(); k < sampled_rows(); k += team_threads()) {
      if (!is_usual(sampled_row(k), limit)) continue;
      ++rows;
      last = sampled_row(k);
    }
    add_up(room_.totals.usual_rows, rows);
    raise_to(room_.totals.last_usual, last);
    sync_team();
    if (room_.totals.usual_rows == 0) return;
    const Unit unit = Unit::near(limit);
    if (thread_index() < kLeastTeam) sum_usual_rows(limit, unit);
    sync_team();

    const float weight = 1.0F / static_cast<float>(room_.totals.usual_rows);
    u32 widest = 0;
    u32 largest = 0;
    for (u32 column = thread_index(); column < kTileColumns; column += team_threads()) {
      const float offset = room_.sums.total(column) * weight;
      const float variance = greater(0.0F, room_.squares.total(column) * weight - offset * offset);
      const Bits mean = fixed::saturate<Float>((room_.pivots[column] + offset) * unit.size);
      store(chunk_ + column * sizeof(Bits), mean);
      room_.variances[column] = variance;
      widest = greater(widest, bits_as<u32>(variance));
      largest = greater(largest, fixed::magnitude_of(Float::widen(mean)));
    }
    raise_to(room_.totals.variance, widest);
    raise_to(room_.totals.mean, largest);
    sync_team();
    // The square root of the spread is halfway between equal errors and equal relative errors.
    for (u32 column = thread_index(); column < kTileColumns; column += team_threads()) {
      const u32 below = room_.totals.variance - bits_as<u32>(room_.variances[column]);
      store(chunk_ + parts_.gains + column,
            static_cast<u8>(lesser((below / 4 + (1U << 18)) >> 19, 64U)));
    }
    sync_team();
  }

  // Sums are taken about one of the rows, so that a mean far above the spread does not swamp it.
  // The least team takes them, so that a larger one rounds alike.
  WL_DEVICE void sum_usual_rows(u32 limit, Unit unit) const {
    Stored<Bits> stored;
    Share<float> pivots;
    Share<float> sums = {};
    Share<float> squares = {};
    read_share<kWhole>(row_at(room_.totals.last_usual), tile_.columns, stored);
    WL_EACH_IN_SHARE (i) pivots[i] = Float::widen(stored.get(i)) * unit.inverse;
    const auto row_of = [&](u32 k) { return sampled_row(k); };
    each_of(sampled_rows(), kLeastTeam / kRowThreads, row_of,
            [&](u32 row, bool is_mine, const Share<float>& values) {
              if (!is_mine || !is_usual(row, limit)) return;
              WL_EACH_IN_SHARE (i) {
                const float offset = values[i] * unit.inverse - pivots[i];
                sums[i] += offset;
                squares[i] += offset * offset;
              }
            });
    sum_columns(sums, room_.sums);
    sum_columns(squares, room_.squares);
    if (row_slot() == 0)
      WL_EACH_IN_SHARE (i) room_.pivots[column_of(i)] = pivots[i];
  }

  WL_DEVICE void code_rows(const u32* nearest) const {
    using namespace fixed;
    const Unit mean_unit = Unit::near(room_.totals.mean);
    Share<float> means;
    Share<float> weights;
    read_channels<Float>(chunk_, parts_, means, weights);
    WL_EACH_IN_SHARE (i) {
      means[i] *= mean_unit.inverse;
      weights[i] = divide_roughly(1.0F, weights[i]);
    }
    const float mean_energy = sum_of_row(means, means);

    each_row([&](u32 row, bool is_mine, const Share<float>& values) {
      const bool wanted = is_mine && !is_exact(row);
      const bool marks_nan = room_.sizes[row] >= kSignBit;
      const bool has_gaps = marks_nan || is_short(row);
      const auto close_gaps = [&](Share<float>& share) {
        if (!has_gaps) return;
        WL_EACH_IN_SHARE (i) {
          share[i] = is_finite(values[i]) && (kWhole || column_of(i) < tile_.columns_in(row))
                         ? share[i]
                         : 0;
        }
      };
      const Unit unit = Unit::near(greater(room_.sizes[row] & ~kSignBit, room_.totals.mean));
      Share<float> block;
      WL_EACH_IN_SHARE (i) block[i] = values[i] * unit.inverse;
      close_gaps(block);
      // A row that is nearer to zero than to the means is coded from zero, so zeros stay exact.
      const float mean_scale = mean_unit.size * unit.inverse;
      const bool centred = 2 * sum_of_row(block, means) >= mean_scale * mean_energy;
      const float shift = centred ? mean_scale : 0;
      WL_EACH_IN_SHARE (i) block[i] = (block[i] - shift * means[i]) * weights[i];
      close_gaps(block);

      Share<u32> codes;
      const u32 scale = quantise(block, unit, nearest, codes);
      if (!wanted) return;
      if (marks_nan)
        WL_EACH_IN_SHARE (i) codes[i] = (codes[i] & ~1U) | (is_finite(values[i]) ? 0 : 1);
      put_codes(chunk_ + parts_.codes_of(row), bits_, codes, block);
      if (!leads_row()) return;
      store(entry_of(row), static_cast<u16>(scale | (marks_nan ? kRowMarksNan : 0) |
                                            (centred ? 0 : kRowUncentred)));
    });
  }

  // Returns the row's scale, and leaves the codes' signs in the block. The codes are chosen for a
  // normal distribution of the block's energy, and the scale is then fitted to them, which matters
  // when one value dominates the block.
  WL_DEVICE u32 quantise(Share<float>& block, Unit unit, const u32* nearest,
                         Share<u32>& codes) const {
    using namespace fixed;
    constexpr float kScaleUnit = 1.0F / (kTileColumns * kLevelUnit);
    const float planned =
        scale_of(nearest_scale(sqrtf(sum_of_row(block, block)) * kScaleUnit * unit.size)) *
        unit.inverse;
    const auto last = static_cast<float>(nearest_size(bits_) - 1);
    const float to_fraction =
        planned > 0x1p-100F
            ? divide_roughly(static_cast<float>(resolution(bits_)) * kScaleUnit, planned * last)
            : 0;
    rotate_roughly(block);
    Share<float> levels;
    Share<float> sizes;
    WL_EACH_IN_SHARE (i) {
      // Adding 2^23 leaves the nearest integer in the mantissa.
      sizes[i] = fabsf(block[i]);
      codes[i] = look_up<0x4B000000>(
          nearest, bits_as<u32>(at_most_one(sizes[i] * to_fraction) * last + 0x1p23F));
      levels[i] = bits_as<float>(codes[i]);
    }
    return nearest_scale(
        divide_roughly(sum_of_row(sizes, levels), sum_of_row(levels, levels) * kTileColumns) *
        unit.size);
  }

  Tile tile_;
  FixedChunk parts_;
  u32 bits_;
  const std::byte* numbers_;
  std::byte* chunk_;
  FixedEncoding& room_;
};

/// `nearest` is that table for these bits. The chunk is complete when the team next meets.
template <class Float>
WL_DEVICE void encode_fixed_tile(const Layout& layout, const Tile& tile, const std::byte* numbers,
                                 const u32* nearest, std::byte* chunk, FixedEncoding& room) {
  if (is_whole(tile, numbers, layout.number_bytes))
    return FixedEncoder<Float, true>(layout, tile, numbers, chunk, room).encode(nearest);
  FixedEncoder<Float, false>(layout, tile, numbers, chunk, room).encode(nearest);
}

}  // namespace widelane::WL_LEVEL
