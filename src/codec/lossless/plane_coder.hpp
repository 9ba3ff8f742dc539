// Codes a tile of integers or one-byte floats with rANS, one byte plane at a time from the lowest
// byte. Each plane has its own frequency table.
#pragma once

#include "codec/lossless/chunk.hpp"
#include "codec/lossless/plane_model.hpp"
#include "codec/lossless/rows.hpp"

namespace widelane::WL_LEVEL {

/// The working memory of an encoder and of a decoder, which is shared memory on a GPU.
struct PlaneEncoding {
  PlaneModel model;
  u32 counts[256];
  u32 starts[9];
};
struct PlaneDecoding {
  PlaneModel model;
  u32 slots[kPlaneSlots];  ///< rank << 20 | slots << 8 | byte
};

/// The bytes of one plane in each run of a row.
template <class Row>
struct PlaneBytes {
  Lanes runs[Row::kRuns];

  WL_DEVICE PlaneBytes(const Row& row, u32 plane) {
    WL_UNROLL
    for (u32 k = 0; k < Row::kRuns; ++k) {
      const Run run = row.run(k);
      runs[k] = load_lanes<u8>(run.bytes + plane, run.count, run.stride);
    }
  }
};

WL_DEVICE void clear_counts(PlaneEncoding& smem) {
  sync_lanes();
  for (u32 byte = 0; byte < 256; byte += kLanes) {
    store_lanes<u32>(reinterpret_cast<std::byte*>(smem.counts + byte), 0U);
  }
  sync_lanes();
}

template <class Row>
WL_DEVICE void count_bytes(const Row& row, u32 plane, PlaneEncoding& smem) {
  const PlaneBytes bytes(row, plane);
  WL_UNROLL
  for (u32 k = 0; k < Row::kRuns; ++k) tally(smem.counts, bytes.runs[k], row.run(k).count);
}

/// Estimates the coded size of a plane of `total` bytes, including its model, from a histogram of
/// some or all of them.
WL_DEVICE u32 estimate_plane(const u32* counts, u32 total) {
  Lanes counted = 0U;
  Lanes distinct = 0U;
  Lanes logs = 0U;
  for (u32 byte = 0; byte < 256; byte += kLanes) {
    const Lanes count = gather(counts, lane_index() + byte);
    counted = counted + count;
    distinct = distinct + least(count, 1U);
    logs = logs + count * log2_from(float_bits(greatest(count, 1U)));
  }
  const u32 seen = sum_across(counted);
  const u32 symbols = sum_across(distinct);
  if (symbols == 1) return 0;
  const u32 cost = seen * log2_of(seen) - sum_across(logs);
  return lesser(scaled(cost, total, seen) / (8 * 256) + kBitmapBytes + symbols, total);
}

WL_DEVICE void load_plane_model(const std::byte* chunk, const ChunkHead& head, u32 at,
                                PlaneModel& model) {
  sync_lanes();
  if (is_leader()) {
    read_plane_model(reinterpret_cast<const u8*>(chunk + sizeof head), at,
                     static_cast<u32>(head.value), model);
  }
  sync_lanes();
}

class PlaneEncoder {
 public:
  WL_DEVICE explicit PlaneEncoder(PlaneEncoding* smem) : smem_(*smem) {}

  /// Returns the chunk's length, or kGaveUp.
  template <class AnyRows>
  WL_DEVICE u32 encode(const AnyRows& rows, std::byte* chunk) const {
    auto* models = reinterpret_cast<u8*>(chunk + sizeof(ChunkHead));
    if (is_leader()) smem_.starts[0] = 0;
    for (u32 plane = 0; plane < rows.number_bytes; ++plane) model_plane(rows, plane, models);

    bool constant = true;
    u64 value = 0;
    for (u32 plane = 0; plane < rows.number_bytes && constant; ++plane) {
      constant = models[smem_.starts[plane]] == static_cast<u8>(PlaneKind::kConstant);
      if (constant) value |= u64{models[smem_.starts[plane] + 1]} << (8 * plane);
    }
    if (constant) return write_constant_chunk(chunk, value);

    const u32 model_bytes = smem_.starts[rows.number_bytes];
    pad_chunk(chunk, sizeof(ChunkHead) + model_bytes);
    const ChunkHead head{ChunkMode::kPlanes, {}, 0, pad16(model_bytes)};
    RansEncoder encoder(chunk + head.words_at());
    for (u32 plane = rows.number_bytes; plane-- > 0;) {
      load_plane_model(chunk, head, smem_.starts[plane], smem_.model);
      if (!encode_plane(rows, plane, encoder)) return kGaveUp;
    }
    return close_chunk(chunk, head, encoder);
  }

 private:
  template <class AnyRows>
  WL_DEVICE void model_plane(const AnyRows& rows, u32 plane, u8* models) const {
    clear_counts(smem_);
    rows.each_row([&](const auto& row) WL_LAMBDA { count_bytes(row, plane, smem_); });
    sync_lanes();
    if (is_leader()) {
      const u32 start = smem_.starts[plane];
      smem_.starts[plane + 1] =
          start + write_plane_model(smem_.counts, rows.count(), models + start);
    }
    sync_lanes();
  }

  template <class AnyRows>
  WL_DEVICE bool encode_plane(const AnyRows& rows, u32 plane, RansEncoder& encoder) const {
    const PlaneKind kind = smem_.model.kind;
    if (kind == PlaneKind::kConstant) return true;
    const u32 most_words = rows.stored_bytes() / 2;
    rows.each_row_backwards([&]<class Row>(const Row& row) WL_LAMBDA {
      const PlaneBytes bytes(row, plane);
      WL_UNROLL
      for (int k = Row::kRuns - 1; k >= 0; --k) {
        if (row.run(k).count == 0) continue;
        const Mask present = lane_index() < row.run(k).count;
        if (kind == PlaneKind::kPlain) {
          encoder.put_bits(present, bytes.runs[k], 8);
        } else {
          const Lanes code =
              select(present, gather(smem_.model.codes, bytes.runs[k]), kPlaneSlots << 16);
          encoder.put_symbol<kPlanePrecision>(present, code & 0xFFFFU, code >> 16);
        }
      }
      return encoder.words() < most_words;
    });
    return encoder.words() < most_words;
  }

  PlaneEncoding& smem_;
};

class PlaneDecoder {
 public:
  WL_DEVICE explicit PlaneDecoder(PlaneDecoding* smem) : smem_(*smem) {}

  /// False if the head or a model is not that of a chunk of planes.
  template <class AnyRows>
  WL_DEVICE bool decode(const std::byte* chunk, const ChunkHead& head, RansDecoder& decoder,
                        const AnyRows& rows) const {
    if (head.mode != ChunkMode::kPlanes) return false;
    for (u32 plane = 0, at = 0; plane < rows.number_bytes; ++plane, at = smem_.model.end) {
      load_plane_model(chunk, head, at, smem_.model);
      const PlaneKind kind = smem_.model.kind;
      if (kind == PlaneKind::kInvalid) return false;
      if (kind == PlaneKind::kTable) spread_slots();
      rows.each_row([&]<class Row>(const Row& row) WL_LAMBDA {
        decoder.top_up();
        WL_UNROLL
        for (u32 k = 0; k < Row::kRuns; ++k) {
          const Run run = row.run(k);
          if (run.count == 0) break;
          store_lanes<u8>(run.bytes + plane, next_bytes(kind, lane_index() < run.count, decoder),
                          run.count, run.stride);
        }
      });
    }
    return true;
  }

 private:
  WL_DEVICE void spread_slots() const {
    for (u32 byte = 0; byte < 256; ++byte) {
      const u32 slots = smem_.model.codes[byte] >> 16;
      u32* first = smem_.slots + (smem_.model.codes[byte] & 0xFFFF);
      for (u32 rank = 0; rank < slots; rank += kLanes) {
        store_lanes<u32>(reinterpret_cast<std::byte*>(first + rank),
                         ((lane_index() + rank) << 20) | (slots << 8 | byte),
                         lesser(slots - rank, +kLanes));
      }
    }
    sync_lanes();
  }

  WL_DEVICE Lanes next_bytes(PlaneKind kind, const Mask& present, RansDecoder& decoder) const {
    if (kind == PlaneKind::kConstant) return smem_.model.constant;
    if (kind == PlaneKind::kPlain) return decoder.take_bits(present, 8);
    const Lanes entry = gather(smem_.slots, decoder.peek(kPlanePrecision));
    decoder.take_symbol(present, kPlanePrecision, (entry >> 8) & 0xFFFU, entry >> 20);
    return entry;
  }

  PlaneDecoding& smem_;
};

}  // namespace widelane::WL_LEVEL
