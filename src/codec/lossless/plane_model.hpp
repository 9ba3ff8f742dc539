// The model of one byte plane of a tile (byte k of every number), and its serialised form in a
// chunk. These functions run on a single thread.
#pragma once

#include "codec/entropy/lanes.hpp"

namespace widelane::WL_LEVEL {

inline constexpr u32 kPlanePrecision = 11;
inline constexpr u32 kPlaneSlots = 1U << kPlanePrecision;
inline constexpr u32 kBitmapBytes = 32;

enum class PlaneKind : u8 { kConstant, kPlain, kTable, kInvalid };

struct PlaneModel {
  PlaneKind kind;
  u32 constant;
  u32 end;         ///< Where the next plane's model starts.
  u32 codes[256];  ///< For each byte: slots << 16 | first slot.
};

/// An approximate log2 from a float's bits, in 256ths and within 0.01. It uses only integer
/// arithmetic, so that every machine makes the same choices.
template <class Bits>
WL_DEVICE Bits log2_from(const Bits& float_bits) {
  const Bits fraction = (float_bits >> 15) & 0xFFU;
  return (float_bits >> 15) - (127U << 8) + ((fraction * (256U - fraction) * 88U) >> 16);
}
WL_DEVICE u32 log2_of(u32 value) { return log2_from(bits_as<u32>(static_cast<float>(value))); }

/// Extrapolates the cost of `seen` numbers to `total` without overflow. Both are at most 2^16.
WL_DEVICE u32 scaled(u32 cost, u32 total, u32 seen) {
  return cost / seen * total + cost % seen * total / seen;
}

/// Writes the best model for this histogram of `total` bytes, and returns its length.
WL_DEVICE u32 write_plane_model(const u32* counts, u32 total, u8* out) {
  // Normalises the histogram: every byte that occurs gets one slot, and the remaining slots go in
  // proportion to the bytes whose frequency is worth more than one.
  const auto claim = [&](u32 byte) { return greater(counts[byte] * kPlaneSlots, total) - total; };
  u32 spare = kPlaneSlots;
  u64 claims = 0;
  for (u32 byte = 0; byte < 256; ++byte) {
    if (counts[byte] == total) {
      out[0] = static_cast<u8>(PlaneKind::kConstant);
      out[1] = static_cast<u8>(byte);
      return 2;
    }
    spare -= counts[byte] > 0 ? 1 : 0;
    claims += claim(byte);
  }
  const u64 share = ceil_div(u64{spare} << 40, claims);
  u64 met = 0;
  u32 given = 0;
  u32 cost = 0;
  u32 length = 1 + kBitmapBytes;
  for (u32 byte = 0; byte < 256; ++byte) {
    u8& bitmap = out[1 + byte / 8];
    if (byte % 8 == 0) bitmap = 0;
    if (counts[byte] == 0) continue;
    bitmap |= 1U << byte % 8;
    met += claim(byte) * share;
    const u32 slots = 1 + static_cast<u32>(met >> 40) - given;
    given += slots - 1;
    out[length++] = static_cast<u8>(slots < 0x80 ? slots : slots | 0x80);
    if (slots >= 0x80) out[length++] = static_cast<u8>(slots >> 7);
    cost += counts[byte] * ((kPlanePrecision << 8) - log2_of(slots));
  }
  const bool pays = cost / (8 * 256) + length < total;
  out[0] = static_cast<u8>(pays ? PlaneKind::kTable : PlaneKind::kPlain);
  return pays ? length : 1;
}

/// Parses the model at offset `at` of `size` untrusted bytes. A malformed one gets the kind
/// kInvalid.
WL_DEVICE void read_plane_model(const u8* bytes, u32 at, u32 size, PlaneModel& model) {
  const auto next = [&]() -> u32 { return at++ < size ? bytes[at - 1] : 0; };
  model.kind = static_cast<PlaneKind>(lesser(next(), static_cast<u32>(PlaneKind::kInvalid)));
  if (model.kind == PlaneKind::kConstant) model.constant = next();
  if (model.kind == PlaneKind::kTable) {
    const u32 bitmap = at;
    at += kBitmapBytes;
    u32 first = 0;
    for (u32 byte = 0; byte < 256 && at <= size; ++byte) {
      u32 slots = 0;
      if ((bytes[bitmap + byte / 8] >> byte % 8 & 1) != 0) slots = next();
      if (slots >= 0x80) slots = (slots & 0x7F) | next() << 7;
      model.codes[byte] = slots << 16 | first;
      first += slots;
    }
    if (first != kPlaneSlots) model.kind = PlaneKind::kInvalid;
  }
  if (at > size) model.kind = PlaneKind::kInvalid;
  model.end = at;
}

}  // namespace widelane::WL_LEVEL
