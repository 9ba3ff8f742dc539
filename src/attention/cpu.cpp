// Attention of four queries over one head's page, compiled once for each CpuLevel. It is bound by
// memory.
//
// A `fixed` row is gain * rotate(levels) * scale + mean. The Hadamard rotation is symmetric, so it
// and the gains are applied to the queries and the outputs instead, once for each tile, and the
// rows are never decoded. Only the few special rows, which are exact or not finite, are restored
// one by one.
#include "attention/kernel.hpp"
#include "attention/readers.hpp"

namespace widelane::WL_LEVEL {
namespace {

using namespace attention;

constexpr u32 kRowsTogether = kWidth / kQueries;
constexpr u32 kVectorsTogether = kWidth == 16 ? 4 : 2;
constexpr u32 kStripFloats = kQueries * kTileColumns;
constexpr float kMinusInfinity = -__builtin_inff();

/// One strip of 64 channels for each query.
using Strip = Fragment<float>[kQueries];
/// The scores of each row and query, which softmax_step() turns into weights in place.
using ByRow = float[kPageTokens][kQueries];

struct Rows {
  u32 first, last;
};

template <class Row>
WL_INLINE void put_in_order_of(const Fragment<float>& from, Fragment<float>& to) {
  WL_UNROLL_FRAGMENT
  for (u32 place = 0; place < kTileColumns; ++place) to[place] = from[Row::column(place)];
}

template <class Tile>
void score(const Tile* tiles, u32 strips, const Strip* queries, Rows rows, ByRow& scores) {
  for (u32 first = rows.first; first < rows.last; first += kRowsTogether) {
    Floats sums[kWidth] = {};
    for (u32 strip = 0; strip < strips; ++strip) {
      WL_UNROLL
      for (u32 r = 0; r < kRowsTogether; ++r) {
        const auto row = tiles[strip].row(first + r);
        WL_UNROLL
        for (u32 i = 0; i < kVectors; ++i) {
          const Floats key = row.get(i);
          WL_UNROLL
          for (u32 q = 0; q < kQueries; ++q)
            sums[r * kQueries + q] += key * load<Floats>(&queries[strip][q][i * kWidth]);
        }
      }
    }
    store(scores[first], sums_of(sums));
  }
}

template <u32 kFirst = 0, class Tile>
void weigh(const Tile& tile, const ByRow& weights, Rows rows, Strip& outputs) {
  Floats sums[kQueries][kVectorsTogether] = {};
  for (u32 number = rows.first; number < rows.last; ++number) {
    const auto row = tile.row(number);
    WL_UNROLL
    for (u32 i = 0; i < kVectorsTogether; ++i) {
      const Floats value = row.get(kFirst + i);
      WL_UNROLL
      for (u32 q = 0; q < kQueries; ++q) sums[q][i] += value * weights[number][q];
    }
  }
  for (u32 q = 0; q < kQueries; ++q) {
    float found[kVectorsTogether * kWidth];
    memcpy(found, sums[q], sizeof found);
    for (u32 i = 0; i < kVectorsTogether * kWidth; ++i)
      outputs[q][Tile::Row::column(kFirst * kWidth + i)] = found[i];
  }
  if constexpr (kFirst + kVectorsTogether < kVectors)
    weigh<kFirst + kVectorsTogether>(tile, weights, rows, outputs);
}

/// Sums one query's lanes of a vector that is laid out like the scores.
WL_INLINE float sum_for(u32 query, Floats lanes) {
  float sum = 0;
  for (u32 lane = query; lane < kWidth; lane += kQueries) sum += lanes[lane];
  return sum;
}

/// One step of the online softmax: turns a page's scores into weights, and rescales the running
/// sums and outputs to the new maximum.
void softmax_step(const HeadPage& page, Rows padded, ByRow& scores, Partial& partial) {
  for (u32 q = 0; q < kQueries; ++q) {
    for (u32 row = padded.first; row < page.first; ++row) scores[row][q] = kMinusInfinity;
    for (u32 row = page.last; row < padded.last; ++row) scores[row][q] = kMinusInfinity;
  }
  const auto before =
      each_lane<Floats>([&](u32 lane) WL_LAMBDA { return partial.peaks[lane % kQueries]; });
  Floats peaks = before;
  for (u32 row = padded.first; row < padded.last; row += kRowsTogether) {
    const auto own = load<Floats>(scores[row]);
    peaks = own > peaks ? own : peaks;
  }
  for (u32 lane = 0; lane < kWidth; ++lane)
    partial.peaks[lane % kQueries] = greater(partial.peaks[lane % kQueries], float{peaks[lane]});
  peaks = each_lane<Floats>([&](u32 lane) WL_LAMBDA { return partial.peaks[lane % kQueries]; });
  Floats totals{};
  for (u32 row = padded.first; row < padded.last; row += kRowsTogether) {
    const Floats weights = exp_of(load<Floats>(scores[row]) - peaks);
    store(scores[row], weights);
    totals += weights;
  }
  const Floats rescale = exp_of(before - peaks);
  for (u32 q = 0; q < kQueries; ++q) {
    partial.sums[q] = partial.sums[q] * rescale[q] + sum_for(q, totals);
    for (u32 strip = 0; strip < page.strips; ++strip) {
      WL_EACH_IN_FRAGMENT (i)
        partial.outputs[strip * kStripFloats + q * kTileColumns + i] *= rescale[q];
    }
  }
}

WL_INLINE Rows padded_rows(const HeadPage& page) {
  return {page.first / kRowsTogether * kRowsTogether,
          ceil_div(page.last, kRowsTogether) * kRowsTogether};
}

template <class Float>
void attend_raw(const HeadPage& page, const Strip* queries, Partial& partial) {
  using Tile = RawTile<Float>;
  alignas(64) Strip ordered[kMostStrips];
  alignas(64) ByRow scores;
  Tile keys[kMostStrips];
  for (u32 strip = 0; strip < page.strips; ++strip) {
    keys[strip] = {page.keys + strip * page.tile_bytes};
    for (u32 q = 0; q < kQueries; ++q)
      put_in_order_of<typename Tile::Row>(queries[strip][q], ordered[strip][q]);
  }
  score(keys, page.strips, ordered, padded_rows(page), scores);
  softmax_step(page, padded_rows(page), scores, partial);
  for (u32 strip = 0; strip < page.strips; ++strip) {
    alignas(64) Strip outputs;
    weigh(Tile{page.values + strip * page.tile_bytes}, scores, {page.first, page.last}, outputs);
    for (u32 i = 0; i < kStripFloats; ++i)
      partial.outputs[strip * kStripFloats + i] += outputs[i / kTileColumns][i % kTileColumns];
  }
}

/// The means, gains and row scales of a `fixed` chunk. Special rows get a scale of zero and no
/// mean, and are listed separately.
template <class Float>
struct FixedTile {
  const std::byte* chunk;
  alignas(64) Fragment<float> means;
  alignas(64) Fragment<float> gains;
  alignas(64) float scales[kPageTokens];
  /// 1 for the rows to which the means are added.
  alignas(64) float centred[kPageTokens + kWidth];
  u16 special_rows[kPageTokens];
  u32 special_count;

  void open(const HeadPage& page, const std::byte* start) {
    chunk = start;
    read_channels<Float>(chunk, page.parts, means, gains);
    u16 entries[kPageTokens];
    u8 is_special[kPageTokens];
    memcpy(entries, chunk + page.parts.scales, sizeof entries);
    for (u32 row = 0; row < kPageTokens; ++row) {
      const u32 entry = entries[row];
      is_special[row] = fixed::is_special_row(entry);
      scales[row] = fixed::scale_of(is_special[row] ? 0 : entry);
      centred[row] = entry < fixed::kRowFirstExact ? 1 : 0;
    }
    special_count = 0;
    for (u32 first = 0; first < kPageTokens; first += 8) {
      for (u64 special = load<u64>(is_special + first); special != 0; special &= special - 1) {
        const u32 row = first + __builtin_ctzll(special) / 8;
        if (row >= page.first && row < page.last) special_rows[special_count++] = row;
      }
    }
  }

  [[nodiscard]] WL_INLINE Codes codes(const HeadPage& page, const std::byte* next) const {
    return {chunk + page.parts.codes, next, scales,
            fixed::kTables.levels + fixed::levels_start(page.bits), page.bits};
  }

  /// The `centred` flags from `row` on, laid out like the scores.
  [[nodiscard]] WL_INLINE Floats centred_from(u32 row) const {
    return repeat_lanes<kQueries>(load<Floats>(centred + row));
  }

  void restore_special(const HeadPage& page, u32 row, Fragment<float>& values) const {
    using Bits = typename Float::Bits;
    const u32 entry = load<u16>(chunk + page.parts.scales + 2 * row);
    const u32 rank = (entry & fixed::kRowScaleMask) - fixed::kRowFirstExact;
    if (rank >= page.parts.exact_rows) {
      WL_EACH_IN_FRAGMENT (i) values[i] = __builtin_nanf("");
      return;
    }
    Fragment<Bits> exact;
    const u32 split = page.parts.code_bytes;
    memcpy(exact, chunk + page.parts.exact_byte(row, rank, 0), split);
    memcpy(reinterpret_cast<std::byte*>(exact) + split,
           chunk + page.parts.exact_byte(row, rank, split), page.parts.rest_bytes);
    WL_EACH_IN_FRAGMENT (i) values[i] = Float::widen(exact[i]);
  }
};

template <class Float, class Tile>
void score_fixed(const HeadPage& page, const Strip* queries, ByRow& scores) {
  FixedTile<Float> models[kMostStrips];
  Tile keys[kMostStrips] = {};
  alignas(64) Strip rotated[kMostStrips];
  alignas(64) Fragment<float> work;
  for (u32 strip = 0; strip < page.strips; ++strip) {
    models[strip].open(page, page.keys + strip * page.tile_bytes);
    keys[strip] = Tile{models[strip].codes(page, page.values + strip * page.tile_bytes)};
    for (u32 q = 0; q < kQueries; ++q) {
      WL_EACH_IN_FRAGMENT (i) work[i] = queries[strip][q][i] * models[strip].gains[i];
      rotate(work);
      put_in_order_of<typename Tile::Row>(work, rotated[strip][q]);
    }
  }
  const Rows rows = padded_rows(page);
  score(keys, page.strips, rotated, rows, scores);
  for (u32 strip = 0; strip < page.strips; ++strip) {
    const FixedTile<Float>& model = models[strip];
    float offsets[kQueries];
    for (u32 q = 0; q < kQueries; ++q) offsets[q] = sum_of_row(queries[strip][q], model.means);
    const auto offset =
        each_lane<Floats>([&](u32 lane) WL_LAMBDA { return offsets[lane % kQueries]; });
    for (u32 row = rows.first; row < rows.last; row += kRowsTogether) {
      store(scores[row], load<Floats>(scores[row]) + offset * model.centred_from(row));
    }
    for (u32 i = 0; i < model.special_count; ++i) {
      const u32 row = model.special_rows[i];
      model.restore_special(page, row, work);
      for (u32 q = 0; q < kQueries; ++q) scores[row][q] += sum_of_row(queries[strip][q], work);
    }
  }
}

template <class Float, class Tile>
void attend_fixed(const HeadPage& page, const Strip* queries, Partial& partial) {
  alignas(64) ByRow scores;
  score_fixed<Float, Tile>(page, queries, scores);
  const Rows rows = padded_rows(page);
  softmax_step(page, rows, scores, partial);
  for (u32 strip = 0; strip < page.strips; ++strip) {
    FixedTile<Float> model;
    model.open(page, page.values + strip * page.tile_bytes);
    alignas(64) Strip outputs;
    weigh(Tile{model.codes(page, page.next_keys + strip * page.tile_bytes)}, scores,
          {page.first, page.last}, outputs);
    Floats centred{};
    for (u32 row = rows.first; row < rows.last; row += kRowsTogether) {
      centred += load<Floats>(scores[row]) * model.centred_from(row);
    }
    float* total = partial.outputs + strip * kStripFloats;
    for (u32 q = 0; q < kQueries; ++q) {
      const float centred_weight = sum_for(q, centred);
      rotate(outputs[q]);
      WL_EACH_IN_FRAGMENT (i)
        total[q * kTileColumns + i] +=
            outputs[q][i] * model.gains[i] + centred_weight * model.means[i];
    }
    for (u32 special = 0; special < model.special_count; ++special) {
      const u32 row = model.special_rows[special];
      model.restore_special(page, row, outputs[0]);
      for (u32 q = 0; q < kQueries; ++q) {
        WL_EACH_IN_FRAGMENT (i) total[q * kTileColumns + i] += scores[row][q] * outputs[0][i];
      }
    }
  }
}

}  // namespace

void attend_page(const HeadPage& page, const float* queries, Partial& partial) {
  const auto* strips = reinterpret_cast<const Strip*>(queries);
  fixed::with_float(page.number, [&]<class Float>(Float) {
    if (page.bits == 0) return attend_raw<Float>(page, strips, partial);
    if (page.bits == 4) return attend_fixed<Float, FourBitCodes>(page, strips, partial);
    if (page.bits > 6) return attend_fixed<Float, AnyCodes<128>>(page, strips, partial);
    attend_fixed<Float, AnyCodes<32>>(page, strips, partial);
  });
}

}  // namespace widelane::WL_LEVEL
