// Decodes one part of a tile of 8-bit floats, with one table look-up for each byte.
#pragma once

#include "codec/lossless/float8_code.hpp"
#include "codec/lossless/open_bitstreams.hpp"
#include "codec/lossless/plain_tile.hpp"

namespace widelane::WL_LEVEL {

/// Indexed by the next kCodeBits of a bitstream. An entry's low byte is the number of bits to read.
/// Adding its high byte to those bits gives the value, modulo 256, for codes and escapes alike.
struct Float8DecodingTable {
  /// The only entry of a raw bitstream.
  static constexpr u32 kRawSlot = float8::kSlots;

  u16 entries[float8::kSlots + 2];  // The last is padding, as a gather reads four bytes.
  /// The values in canonical order. Each of those without a code has a place in the second half,
  /// so that no two lanes write to one.
  u8 sorted[2 * float8::kValues];

  /// The code must be valid.
  WL_DEVICE void build(const Float8Code& code) {
    Lanes ranks[Float8Code::kOwnValues];
    Lanes counts = 0U;  // Lane `n` has the number of codes of `n` bits.
    u32 rank = 0;
    code.number(ranks, [&](u32 bits, u32 count) WL_LAMBDA {
      counts = select(lane_index() == bits, count, counts);
      rank += count;
      return rank - count;
    });
    WL_UNROLL
    for (u32 k = 0; k < Float8Code::kOwnValues; ++k) {
      const Lanes value = Float8Code::value(k);
      scatter(sorted, select(code.length(k) == 0U, value + float8::kValues, ranks[k]), value);
    }
    sync_lanes();

    u32 slot = 0;
    const auto fill_to = [&](u32 end, auto entry_of) WL_LAMBDA {
      for (; slot < end; slot = lesser(slot + kLanes, end)) {
        store_lanes<u16>(reinterpret_cast<std::byte*>(entries + slot),
                         entry_of(least(lane_index() + slot, end - 1)),
                         lesser(end - slot, +kLanes));
      }
    };
    rank = 0;
    for (u32 bits = 1; bits <= float8::kCodeBits; ++bits) {
      const u32 spare = float8::kCodeBits - bits;
      const u32 first_code = slot >> spare;
      const u32 count = lane_value(counts, bits);
      fill_to(slot + (count << spare), [&](const Lanes& slots) WL_LAMBDA {
        const Lanes codes = slots >> spare;
        return ((gather(sorted, codes - first_code + rank) - codes) << 8) | bits;
      });
      rank += count;
    }
    fill_to(kRawSlot + 1, [](const Lanes& slots) WL_LAMBDA {
      return select(slots == kRawSlot, 8U, float8::kEscapedBits);
    });
  }
};

class Float8Decoder {
 public:
  /// The arguments are as for FloatDecoder.
  WL_DEVICE Float8Decoder(const ByteRun& tile, const std::byte* chunk, const std::byte* words,
                          u32 length)
      : tile_(tile), chunk_(chunk), words_(words), length_(length) {}

  /// Builds the chunk's table, if it needs one. Both this and decode() are safe on any bytes, and
  /// return false if they break the format's rules. decode() must not follow a failure.
  WL_DEVICE bool prepare(Float8DecodingTable& table) const {
    if (is_stored()) return true;
    if (length_ == 0 || length_ > pad16(tile_.size)) return false;
    const auto head = load<lossless::FloatHead>(chunk_);
    if (head.mode == lossless::FloatMode::kConstant) return length_ == sizeof(Quad);
    if (head.mode != lossless::FloatMode::kDense || head.dropped != 0 || head.zero_bits != 0 ||
        !head.fits(tile_.parts(), length_)) {
      return false;
    }
    const Float8Code code(load_lanes<u32>(chunk_ + lossless::kShapesAt));
    if (!code.is_valid()) return false;
    table.build(code);
    return true;
  }

  WL_DEVICE bool decode(const Float8DecodingTable& table, u32 index) const {
    const ByteRun part = tile_.part(index);
    if (is_stored()) {
      copy_bytes(part.data, chunk_ + index * float8::kPartBytes, part.size);
      return true;
    }
    const auto head = load<lossless::FloatHead>(chunk_);
    if (head.mode == lossless::FloatMode::kConstant) {
      fill_tile(part.as_row(), load<u64>(chunk_ + sizeof head));
      return true;
    }
    return read_bitstreams(head, words_, length_, tile_.parts(), index,
                           [&](BitstreamReader& bitstreams, const Lanes& lengths) WL_LAMBDA {
                             const Mask raw = lengths == part.raw_bits();
                             if (part.is_whole()) {
                               decode<true>(table, part, raw, bitstreams);
                             } else {
                               decode<false>(table, part, raw, bitstreams);
                             }
                           });
  }

 private:
  [[nodiscard]] WL_DEVICE bool is_stored() const { return length_ == pad16(tile_.size); }

  template <bool kWhole>
  WL_DEVICE static void decode(const Float8DecodingTable& table, const ByteRun& part,
                               const Mask& raw, BitstreamReader& bitstreams) {
    constexpr u32 kBatch = kWhole ? float8::kBatchRows : 1;
    const LaneTable<u16> entries(table.entries, select(raw, Float8DecodingTable::kRawSlot, 0U));
    const Lanes slot_bits = opaque(select(raw, 0U, float8::kCodeBits));
    for (u32 first = 0; first < part.rows(); first += kBatch) {
      WL_UNROLL_ON_GPU
      for (u32 row = first; row != first + kBatch; ++row) {
        Lanes values[4];  // Each is in byte 1 of its word.
        WL_UNROLL
        for (u32 pair = 0; pair < 4; pair += 2) {
          Lanes window = bitstreams.peek();
          Lanes taken = 0U;
          WL_UNROLL
          for (u32 k = pair; k < pair + 2; ++k) {
            Lanes entry = entries[top_bits(window, slot_bits)];
            if constexpr (!kWhole)
              entry = select(lane_index() < part.lanes_with(row, k), entry, 0U);
            values[k] = top_bits(window, entry) * 256U + entry;
            window = drop_top(window, entry);
            taken = taken + entry;
          }
          bitstreams.skip_entry(taken);
        }
        std::byte* at = part.data + row * float8::kRowBytes;
        if constexpr (kWhole) {
          store_lanes<u32>(at, second_bytes(values));
        } else {
          WL_UNROLL
          for (u32 k = 0; k < 4; ++k)
            store_lanes<u8>(at + k, values[k] >> 8, part.lanes_with(row, k), 4);
        }
      }
    }
  }

  ByteRun tile_;
  const std::byte* chunk_;
  const std::byte* words_;
  u32 length_;
};

}  // namespace widelane::WL_LEVEL
