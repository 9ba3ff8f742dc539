// A staging buffer of a few rows of 32-bit words, between the tensor and the predictor. Everything
// that depends on the dtype happens on the tensor's side, so the coder is compiled only once. A
// lane reads only what it wrote itself, so no barrier is needed.
#pragma once

#include "codec/bounded/rows.hpp"

namespace widelane::WL_LEVEL {

template <u32 kStagedRows>
struct alignas(16) Stage {
  static constexpr u32 kRows = kStagedRows;

  u32 words[kRows][kRowRuns][kLanes];

  [[nodiscard]] WL_DEVICE Lanes get(u32 row, u32 k) const {
    return load_lanes<u32>(reinterpret_cast<const std::byte*>(words[row][k]));
  }
  WL_DEVICE void put(u32 row, u32 k, const Lanes& lanes) {
    store_lanes<u32>(reinterpret_cast<std::byte*>(words[row][k]), lanes);
  }

  /// Reads a staged row. Runs beyond those of the shape are zero.
  [[nodiscard]] WL_DEVICE RowLanes row(u32 index, const RowShape& shape) const {
    RowLanes lanes = row_of(0);
    WL_UNROLL
    for (u32 k = 0; k < kRowRuns; ++k) {
      if (k < shape.runs) lanes.runs[k] = get(index, k);
    }
    return lanes;
  }

  /// Calls use(row, k, lanes).
  template <class Use>
  WL_DEVICE void each_run(const PanelRow& first, u32 rows, Use use) const {
    for (u32 index = 0; index < rows; ++index) {
      for (u32 k = 0; k < first.shape.runs; ++k) use(index, k, get(index, k));
    }
  }

  /// Loads `rows` rows from the tensor, and stages map(bits) for each number.
  template <class Bits, class Map>
  WL_DEVICE void read(const PanelRow& first, u32 rows, Map map) {
    for (u32 k = 0; k < first.shape.runs; ++k) {
      const Run run = first.run(k);
      load_mapped<Bits, kRows>(run.bytes, first.pitch, rows, run.count, run.stride, map,
                               [&](u32 index, const Lanes& lanes)
                                   WL_LAMBDA { put(index, k, lanes); });
    }
  }
};

/// The decoder stages fewer rows: on a GPU it has less shared memory to spare, and no load latency
/// to hide.
using ReadStage = Stage<8>;
using WriteStage = Stage<4>;

/// How the coder's 32-bit words map to numbers. A level minus `base` is a signed low word. A wide
/// tile, whose levels need more than 32 bits, adds a high word times 2^32, which is coded in a
/// second pass.
struct WordMapping {
  Scale scale;
  u64 base;
  bool wide;
  bool high;  ///< Whether the high words are being coded.
};

/// Stores a value in memory that all lanes read, with a warp barrier before and after.
template <class T>
WL_DEVICE void broadcast(T& to, const T& value) {
  sync_lanes();
  if (is_leader()) to = value;
  sync_lanes();
}

WL_DEVICE u64 widen_word(u32 low) { return static_cast<u64>(static_cast<std::int32_t>(low)); }

WL_DEVICE u64 bits_at(const std::byte* number, u32 bytes) {
  assume_global(number);
  return with_bits(bytes, [&]<class Bits>(Bits) -> u64 { return load<Bits>(number); });
}

template <class Levels>
WL_DEVICE void read_levels(const WordMapping& mapping, const PanelRow& first, u32 rows,
                           ReadStage& stage) {
  using Level = typename Levels::Level;
  const Levels levels(mapping.scale);
  const auto base = static_cast<Level>(mapping.base);
  const bool high = sizeof(Level) == 8 && mapping.high;
  stage.read<typename Levels::Bits>(first, rows, [=](typename Levels::Bits bits) {
    const u64 offset = levels.level_of(bits) - base;
    return static_cast<u32>(high ? (offset - widen_word(offset)) >> 32 : offset);
  });
}

WL_OUTLINE void read_any_levels(const WordMapping& mapping, PanelRow first, u32 rows,
                                ReadStage& stage) {
  assume_shared(&mapping);
  assume_shared(&stage);
  with_levels(mapping.scale.type,
              [&]<class Levels>() WL_LAMBDA { read_levels<Levels>(mapping, first, rows, stage); });
}

WL_DEVICE void read_words(const WordMapping& mapping, const PanelRow& first, u32 rows,
                          ReadStage& stage) {
  if (first.of_picture) return read_levels<SmallIntegerLevels<u8>>(mapping, first, rows, stage);
  read_any_levels(mapping, first, rows, stage);
}

/// Converts staged words to numbers in the tensor. In a wide tile the first pass parks the low
/// words in the tensor, and the second combines them with the high words.
WL_DEVICE void write_words(const WordMapping& mapping, const PanelRow& first, u32 rows,
                           const WriteStage& stage) {
  with_levels(mapping.scale.type, [&]<class Levels>() {
    using Bits = typename Levels::Bits;
    const Levels levels(mapping.scale);
    const auto base = static_cast<typename Levels::Level>(mapping.base);
    const bool high = sizeof(Bits) == 8 && mapping.high;
    const bool waits = sizeof(Bits) == 8 && mapping.wide && !high;
    const auto number = [=](u32 word, Bits low) -> Bits {
      if (waits) return widen_word(word);
      return levels.number_of(base + (high ? low + (u64{word} << 32) : widen_word(word)));
    };
    for (u32 k = 0; k < first.shape.runs; ++k) {
      const Run run = first.run(k);
      store_mapped<Bits, WriteStage::kRows>(
          run.bytes, first.pitch, rows, run.count, run.stride, high,
          [&](u32 index) WL_LAMBDA { return stage.get(index, k); }, number);
    }
  });
}

}  // namespace widelane::WL_LEVEL
