// Encodes a `fixed` tile in three passes: each row's size (its largest magnitude), the channels'
// statistics, and the codes. Values are first scaled by a power of two, so that their squares
// neither overflow nor underflow.
#pragma once

#include <cmath>

#include "codec/fixed/decoder.hpp"

namespace widelane::WL_LEVEL {

/// The encoder's working memory, which is shared memory on a GPU.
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
                         std::byte* chunk, FixedEncoding& smem)
      : tile_(tile),
        parts_(FixedChunk::of(layout.tiling, sizeof(Bits), layout.bits)),
        bits_(layout.bits),
        numbers_(numbers),
        chunk_(chunk),
        smem_(smem) {}

  WL_DEVICE void encode(const u32* nearest) const {
    for (u32 at = thread_index() * sizeof(Quad); at < parts_.bytes;
         at += block_threads() * sizeof(Quad)) {
      store(chunk_ + at, Quad{});
    }
    if (thread_index() == 0) smem_.totals = {};
    measure_rows();
    sync_block();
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
  [[nodiscard]] WL_DEVICE bool is_exact(u32 row) const { return smem_.is_exact[row]; }
  [[nodiscard]] WL_DEVICE bool is_short(u32 row) const {
    return !kWhole && tile_.columns_in(row) != tile_.columns;
  }
  [[nodiscard]] WL_DEVICE const std::byte* row_at(u32 row) const {
    return numbers_ + row * tile_.stride * sizeof(Bits);
  }
  [[nodiscard]] WL_DEVICE static bool is_finite(float value) {
    return fixed::magnitude_of(value) < fixed::kInfinity;
  }

  // Calls use(row, is_mine, values) on rows row_of(0) to row_of(count - 1), `at_once` at a time,
  // while the next rows are being loaded. A thread that has no row left gets the last one again,
  // with is_mine false, so that warps stay converged.
  template <class RowOf, class Use>
  WL_DEVICE void each_of(u32 count, u32 at_once, RowOf row_of, Use use) const {
    PackedFragment<Bits> next;
    const auto row_from = [&](u32 first) { return row_of(lesser(first + row_slot(), count - 1)); };
    const auto fetch = [&](u32 row) {
      read_fragment<kWhole>(row_at(row), tile_.columns_in(row), next);
    };
    if (count > 0) fetch(row_from(0));
    for (u32 first = 0; first < count; first += at_once) {
      Fragment<float> values;
      WL_EACH_IN_FRAGMENT (i) values[i] = Float::widen(next.get(i));
      fetch(row_from(first + at_once));
      use(row_from(first), first + row_slot() < count, values);
    }
  }
  template <class Use>
  WL_DEVICE void each_row(Use use) const {
    each_of(tile_.rows, rows_at_once(), [](u32 row) { return row; }, use);
  }

  // A tall tile's statistics come from half of its rows: 0, 3, 4, 7 and so on.
  [[nodiscard]] WL_DEVICE u32 halves() const { return tile_.rows >= 384 ? 1 : 0; }
  [[nodiscard]] WL_DEVICE u32 sampled_rows() const { return tile_.rows >> halves(); }
  [[nodiscard]] WL_DEVICE u32 sampled_row(u32 k) const { return (k << halves()) + (k & halves()); }

  WL_DEVICE void measure_rows() const {
    each_row([&](u32 row, bool is_mine, const Fragment<float>& values) {
      u32 size = 0;
      WL_EACH_IN_FRAGMENT (i) size = greater(size, fixed::magnitude_of(values[i]));
      size = max_of_row(size);
      if (in_any_row(size >= fixed::kInfinity)) {
        u32 finite = 0;
        WL_EACH_IN_FRAGMENT (i)
          finite = greater(finite, is_finite(values[i]) ? fixed::magnitude_of(values[i]) : 0);
        size = max_of_row(finite) | (size >= fixed::kInfinity ? fixed::kSignBit : 0);
      }
      if (!is_mine || !leads_row()) return;
      smem_.sizes[row] = size;
      smem_.is_exact[row] = false;
    });
  }

  // The size above which a row is an outlier: eight times the geometric mean of the rows' sizes.
  // Rows of zeros are often padding, and are left out of the mean.
  [[nodiscard]] WL_DEVICE u32 outlier_limit() const {
    u32 logs = 0;
    u32 rows = 0;
    for (u32 row = thread_index(); row < tile_.rows; row += block_threads()) {
      if (smem_.sizes[row] - 1 >= fixed::kInfinity) continue;
      logs += smem_.sizes[row] >> 15;
      ++rows;
    }
    block_sum(smem_.totals.log_sizes, logs);
    block_sum(smem_.totals.sized_rows, rows);
    sync_block();
    const u32 typical = smem_.totals.log_sizes / greater(smem_.totals.sized_rows, 1U) << 15;
    return lesser(typical + (3U << 23), fixed::kInfinity);
  }

  // A row's priority for being stored exactly. Attention sinks matter most: they are a sequence's
  // first four rows in a KV cache, and huge rows anywhere in hidden states. So the order is the
  // first row, the outliers, the next three rows, and then the largest. The low bits identify the
  // row.
  [[nodiscard]] WL_DEVICE u32 priority_of(u32 row, u32 limit) const {
    const u32 size = smem_.sizes[row] & ~fixed::kSignBit;
    const bool leads = by_channel() && tile_.leads && row < 4;
    const u32 rank = leads && row == 0 ? 4 : size > limit ? 3 : leads ? 2 : 1;
    return rank << 29 | (rank == 2 ? 0 : size >> 11 << 9) | (kMaxTileRows - 1 - row);
  }

  WL_DEVICE void keep_exact_rows(u32 limit) const {
    const u32 count = lesser(parts_.exact_rows, tile_.rows);
    u32 priorities[kMaxTileRows / kLeastBlockThreads];
    WL_UNROLL_FRAGMENT
    for (u32 k = 0; k < kMaxTileRows / kLeastBlockThreads; ++k) {
      const u32 row = thread_index() + k * block_threads();
      priorities[k] = row < tile_.rows ? priority_of(row, limit) : 0;
    }
    for (u32 rank = 0, taken = ~0U; rank < count; taken = smem_.totals.exact[rank++]) {
      u32 best = 0;
      WL_UNROLL_FRAGMENT
      for (const u32 priority : priorities) best = greater(best, priority < taken ? priority : 0);
      block_max(smem_.totals.exact[rank], best);
      sync_block();
    }
    for (u32 rank = row_slot(); rank < count; rank += rows_at_once()) {
      const u32 row = kMaxTileRows - 1 - smem_.totals.exact[rank] % kMaxTileRows;
      PackedFragment<Bits> stored;
      read_fragment<kWhole>(row_at(row), tile_.columns_in(row), stored);
      WL_EACH_IN_FRAGMENT (i)
        store(chunk_ + parts_.exact_byte(row, rank, column_of(i) * sizeof(Bits)), stored.get(i));
      if (!leads_row()) continue;
      store(entry_of(row), static_cast<u16>(fixed::kRowFirstExact + rank));
      smem_.is_exact[row] = true;
    }
    sync_block();
  }

  [[nodiscard]] WL_DEVICE bool is_usual(u32 row, u32 limit) const {
    return smem_.sizes[row] - 1 < limit && !is_exact(row) && !is_short(row);
  }

  // Writes the channels' means and gains, from the usual rows: those that are finite, not zero, and
  // neither outliers, exact nor short. If there are none, the means stay 0 and the gains 1.
  WL_DEVICE void model_channels(u32 limit) const {
    u32 rows = 0;
    u32 last = 0;
    for (u32 k = thread_index(); k < sampled_rows(); k += block_threads()) {
      if (!is_usual(sampled_row(k), limit)) continue;
      ++rows;
      last = sampled_row(k);
    }
    block_sum(smem_.totals.usual_rows, rows);
    block_max(smem_.totals.last_usual, last);
    sync_block();
    if (smem_.totals.usual_rows == 0) return;
    const Unit unit = Unit::near(limit);
    if (thread_index() < kLeastBlockThreads) sum_usual_rows(limit, unit);
    sync_block();

    const float weight = 1.0F / static_cast<float>(smem_.totals.usual_rows);
    u32 widest = 0;
    u32 largest = 0;
    for (u32 column = thread_index(); column < kTileColumns; column += block_threads()) {
      const float offset = smem_.sums.total(column) * weight;
      const float variance = greater(0.0F, smem_.squares.total(column) * weight - offset * offset);
      const Bits mean = fixed::saturate<Float>((smem_.pivots[column] + offset) * unit.size);
      store(chunk_ + column * sizeof(Bits), mean);
      smem_.variances[column] = variance;
      widest = greater(widest, bits_as<u32>(variance));
      largest = greater(largest, fixed::magnitude_of(Float::widen(mean)));
    }
    block_max(smem_.totals.variance, widest);
    block_max(smem_.totals.mean, largest);
    sync_block();
    // A gain is the square root of the channel's relative standard deviation. That is a compromise
    // between equal absolute errors and equal relative errors in all channels.
    for (u32 column = thread_index(); column < kTileColumns; column += block_threads()) {
      const u32 below = smem_.totals.variance - bits_as<u32>(smem_.variances[column]);
      store(chunk_ + parts_.gains + column,
            static_cast<u8>(lesser((below / 4 + (1U << 18)) >> 19, 64U)));
    }
    sync_block();
  }

  // Sums each column's values and squares, relative to one of the rows (the shifted-data
  // algorithm), so that a mean far above the spread does not cancel the variance. Only the first
  // kLeastBlockThreads take part, so that the rounding does not depend on the block's size.
  WL_DEVICE void sum_usual_rows(u32 limit, Unit unit) const {
    PackedFragment<Bits> stored;
    Fragment<float> pivots;
    Fragment<float> sums = {};
    Fragment<float> squares = {};
    read_fragment<kWhole>(row_at(smem_.totals.last_usual), tile_.columns, stored);
    WL_EACH_IN_FRAGMENT (i) pivots[i] = Float::widen(stored.get(i)) * unit.inverse;
    const auto row_of = [&](u32 k) { return sampled_row(k); };
    each_of(sampled_rows(), kLeastBlockThreads / kRowThreads, row_of,
            [&](u32 row, bool is_mine, const Fragment<float>& values) {
              if (!is_mine || !is_usual(row, limit)) return;
              WL_EACH_IN_FRAGMENT (i) {
                const float offset = values[i] * unit.inverse - pivots[i];
                sums[i] += offset;
                squares[i] += offset * offset;
              }
            });
    sum_columns(sums, smem_.sums);
    sum_columns(squares, smem_.squares);
    if (row_slot() == 0)
      WL_EACH_IN_FRAGMENT (i) smem_.pivots[column_of(i)] = pivots[i];
  }

  WL_DEVICE void code_rows(const u32* nearest) const {
    using namespace fixed;
    const Unit mean_unit = Unit::near(smem_.totals.mean);
    Fragment<float> means;
    Fragment<float> weights;
    read_channels<Float>(chunk_, parts_, means, weights);
    WL_EACH_IN_FRAGMENT (i) {
      means[i] *= mean_unit.inverse;
      weights[i] = divide_approx(1.0F, weights[i]);
    }
    const float mean_energy = sum_of_row(means, means);

    each_row([&](u32 row, bool is_mine, const Fragment<float>& values) {
      const bool wanted = is_mine && !is_exact(row);
      const bool marks_nan = smem_.sizes[row] >= kSignBit;
      const bool has_gaps = marks_nan || is_short(row);
      const auto close_gaps = [&](Fragment<float>& fragment) {
        if (!has_gaps) return;
        WL_EACH_IN_FRAGMENT (i) {
          fragment[i] = is_finite(values[i]) && (kWhole || column_of(i) < tile_.columns_in(row))
                            ? fragment[i]
                            : 0;
        }
      };
      const Unit unit = Unit::near(greater(smem_.sizes[row] & ~kSignBit, smem_.totals.mean));
      Fragment<float> row_values;
      WL_EACH_IN_FRAGMENT (i) row_values[i] = values[i] * unit.inverse;
      close_gaps(row_values);
      // A row that is nearer to zero than to the means is coded from zero, so zeros stay exact.
      const float mean_scale = mean_unit.size * unit.inverse;
      const bool centred = 2 * sum_of_row(row_values, means) >= mean_scale * mean_energy;
      const float shift = centred ? mean_scale : 0;
      WL_EACH_IN_FRAGMENT (i) row_values[i] = (row_values[i] - shift * means[i]) * weights[i];
      close_gaps(row_values);

      Fragment<u32> codes;
      const u32 scale = quantise(row_values, unit, nearest, codes);
      if (!wanted) return;
      if (marks_nan)
        WL_EACH_IN_FRAGMENT (i) codes[i] = (codes[i] & ~1U) | (is_finite(values[i]) ? 0 : 1);
      put_codes(chunk_ + parts_.codes_of(row), bits_, codes, row_values);
      if (!leads_row()) return;
      store(entry_of(row), static_cast<u16>(scale | (marks_nan ? kRowMarksNan : 0) |
                                            (centred ? 0 : kRowUncentred)));
    });
  }

  // Rotates and quantises a row, and returns its scale. `row_values` is left rotated, and gives the
  // codes' signs. The codes are chosen as if the values were normal with the row's energy. The
  // scale is then refitted to the codes by least squares, which matters when one value dominates
  // the row.
  WL_DEVICE u32 quantise(Fragment<float>& row_values, Unit unit, const u32* nearest,
                         Fragment<u32>& codes) const {
    using namespace fixed;
    constexpr float kScaleUnit = 1.0F / (kTileColumns * kLevelUnit);
    const float planned = scale_of(nearest_scale(sqrtf(sum_of_row(row_values, row_values)) *
                                                 kScaleUnit * unit.size)) *
                          unit.inverse;
    const auto last = static_cast<float>(nearest_size(bits_) - 1);
    const float to_fraction =
        planned > 0x1p-100F
            ? divide_approx(static_cast<float>(resolution(bits_)) * kScaleUnit, planned * last)
            : 0;
    rotate_approx(row_values);
    Fragment<float> levels;
    Fragment<float> sizes;
    WL_EACH_IN_FRAGMENT (i) {
      // Adding 2^23 leaves the nearest integer in the mantissa.
      sizes[i] = fabsf(row_values[i]);
      codes[i] = look_up<0x4B000000>(
          nearest, bits_as<u32>(at_most_one(sizes[i] * to_fraction) * last + 0x1p23F));
      levels[i] = bits_as<float>(codes[i]);
    }
    return nearest_scale(
        divide_approx(sum_of_row(sizes, levels), sum_of_row(levels, levels) * kTileColumns) *
        unit.size);
  }

  Tile tile_;
  FixedChunk parts_;
  u32 bits_;
  const std::byte* numbers_;
  std::byte* chunk_;
  FixedEncoding& smem_;
};

/// `nearest` is Tables::nearest for the layout's bits. The chunk is complete after the block's next
/// barrier.
template <class Float>
WL_DEVICE void encode_fixed_tile(const Layout& layout, const Tile& tile, const std::byte* numbers,
                                 const u32* nearest, std::byte* chunk, FixedEncoding& smem) {
  if (is_whole(tile, numbers, layout.number_bytes))
    return FixedEncoder<Float, true>(layout, tile, numbers, chunk, smem).encode(nearest);
  FixedEncoder<Float, false>(layout, tile, numbers, chunk, smem).encode(nearest);
}

}  // namespace widelane::WL_LEVEL
