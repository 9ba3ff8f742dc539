// Codes a tile of integers or one-byte floats plane by plane, from the lowest byte, each with a
// table of its own.
#pragma once

#include "codec/lossless/chunk.hpp"
#include "codec/lossless/plane_model.hpp"
#include "codec/lossless/rows.hpp"

namespace widelane::WL_LEVEL {

/// Memory that all the lanes of an encoder or a decoder share.
struct PlaneEncoding {
  PlaneModel model;
  u32 counts[256];
  u32 starts[9];
};
struct PlaneDecoding {
  PlaneModel model;
  u32 slots[kPlaneSlots];  ///< rank << 20 | slots << 8 | byte
};

/// The bytes of one plane on one side of a row.
struct PlaneSide {
  std::byte* bytes;
  u32 count;
  u32 stride;

  WL_DEVICE PlaneSide(const TileRows& rows, u32 plane, u32 row, u32 side)
      : bytes(rows.row(row) + side * kLanes * rows.number_bytes + plane),
        count(lanes_on<false>(side, rows.tile.columns_in(row))),
        stride(rows.number_bytes) {}

  [[nodiscard]] WL_DEVICE Mask present() const { return lane_index() < count; }
  [[nodiscard]] WL_DEVICE Lanes read() const { return load_lanes<u8>(bytes, count, stride); }
  WL_DEVICE void write(const Lanes& values) const { store_lanes<u8>(bytes, values, count, stride); }
};

WL_DEVICE void share_plane_model(const std::byte* chunk, const ChunkHead& head, u32 at,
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
  WL_DEVICE explicit PlaneEncoder(PlaneEncoding* room) : room_(*room) {}

  /// Returns the chunk's length, or kGaveUp.
  WL_DEVICE u32 encode(const TileRows& rows, std::byte* chunk) const {
    auto* models = reinterpret_cast<u8*>(chunk + sizeof(ChunkHead));
    if (is_leader()) room_.starts[0] = 0;
    for (u32 plane = 0; plane < rows.number_bytes; ++plane) model_plane(rows, plane, models);

    bool constant = true;
    u64 value = 0;
    for (u32 plane = 0; plane < rows.number_bytes && constant; ++plane) {
      constant = models[room_.starts[plane]] == static_cast<u8>(PlaneKind::kConstant);
      if (constant) value |= u64{models[room_.starts[plane] + 1]} << (8 * plane);
    }
    if (constant) return write_constant_chunk(chunk, value);

    const u32 model_bytes = room_.starts[rows.number_bytes];
    pad_chunk(chunk, sizeof(ChunkHead) + model_bytes);
    const ChunkHead head{ChunkMode::kPlanes, {}, 0, pad16(model_bytes)};
    RansEncoder encoder(chunk + head.words_at());
    for (u32 plane = rows.number_bytes; plane-- > 0;) {
      share_plane_model(chunk, head, room_.starts[plane], room_.model);
      if (!encode_plane(rows, plane, encoder)) return kGaveUp;
    }
    return close_chunk(chunk, head, encoder);
  }

 private:
  WL_DEVICE void model_plane(const TileRows& rows, u32 plane, u8* models) const {
    for (u32 byte = 0; byte < 256; byte += kLanes) {
      store_lanes<u32>(reinterpret_cast<std::byte*>(room_.counts + byte), 0U);
    }
    sync_lanes();
    for (u32 row = 0; row < rows.tile.rows; ++row) {
      const PlaneSide sides[2] = {{rows, plane, row, 0}, {rows, plane, row, 1}};
      const Lanes bytes[2] = {sides[0].read(), sides[1].read()};
      tally(room_.counts, bytes[0], sides[0].count);
      tally(room_.counts, bytes[1], sides[1].count);
    }
    sync_lanes();
    if (is_leader()) {
      const u32 start = room_.starts[plane];
      room_.starts[plane + 1] =
          start + write_plane_model(room_.counts, rows.tile.numbers(), models + start);
    }
    sync_lanes();
  }

  WL_DEVICE bool encode_plane(const TileRows& rows, u32 plane, RansEncoder& encoder) const {
    const PlaneKind kind = room_.model.kind;
    if (kind == PlaneKind::kConstant) return true;
    const u32 most_words = rows.stored_bytes() / 2;
    for (u32 row = rows.tile.rows; row-- > 0 && encoder.words() < most_words;) {
      const PlaneSide sides[2] = {{rows, plane, row, 0}, {rows, plane, row, 1}};
      const Lanes bytes[2] = {sides[0].read(), sides[1].read()};
      WL_UNROLL
      for (int side = 1; side >= 0; --side) {
        const Mask present = sides[side].present();
        if (kind == PlaneKind::kPlain) {
          encoder.put_bits(present, bytes[side], 8);
        } else {
          const Lanes code =
              select(present, gather(room_.model.codes, bytes[side]), kPlaneSlots << 16);
          encoder.put_symbol<kPlanePrecision>(present, code & 0xFFFFU, code >> 16);
        }
      }
    }
    return encoder.words() < most_words;
  }

  PlaneEncoding& room_;
};

class PlaneDecoder {
 public:
  WL_DEVICE explicit PlaneDecoder(PlaneDecoding* room) : room_(*room) {}

  /// False if the head or a model is not that of a chunk of planes.
  WL_DEVICE bool decode(const std::byte* chunk, const ChunkHead& head, RansDecoder& decoder,
                        const TileRows& rows) const {
    if (head.mode != ChunkMode::kPlanes) return false;
    for (u32 plane = 0, at = 0; plane < rows.number_bytes; ++plane, at = room_.model.end) {
      share_plane_model(chunk, head, at, room_.model);
      const PlaneKind kind = room_.model.kind;
      if (kind == PlaneKind::kInvalid) return false;
      if (kind == PlaneKind::kTable) spread_slots();
      for (u32 row = 0; row < rows.tile.rows; ++row) {
        decoder.top_up();
        WL_UNROLL
        for (u32 side = 0; side < 2; ++side) {
          const PlaneSide bytes(rows, plane, row, side);
          bytes.write(next_bytes(kind, bytes.present(), decoder));
        }
      }
    }
    return true;
  }

 private:
  WL_DEVICE void spread_slots() const {
    for (u32 byte = 0; byte < 256; ++byte) {
      const u32 slots = room_.model.codes[byte] >> 16;
      u32* first = room_.slots + (room_.model.codes[byte] & 0xFFFF);
      for (u32 rank = 0; rank < slots; rank += kLanes) {
        store_lanes<u32>(reinterpret_cast<std::byte*>(first + rank),
                         ((lane_index() + rank) << 20) | (slots << 8 | byte),
                         lesser(slots - rank, +kLanes));
      }
    }
    sync_lanes();
  }

  WL_DEVICE Lanes next_bytes(PlaneKind kind, const Mask& present, RansDecoder& decoder) const {
    if (kind == PlaneKind::kConstant) return room_.model.constant;
    if (kind == PlaneKind::kPlain) return decoder.take_bits(present, 8);
    const Lanes entry = gather(room_.slots, decoder.peek(kPlanePrecision));
    decoder.take_symbol(present, kPlanePrecision, (entry >> 8) & 0xFFFU, entry >> 20);
    return entry;
  }

  PlaneDecoding& room_;
};

}  // namespace widelane::WL_LEVEL
