// Built once for each CpuLevel, under the rules at the top of codec/cpu_kernels.cpp.
#include "codec/bounded/cpu.hpp"

#include "codec/bounded/decoder.hpp"
#include "codec/bounded/encoder.hpp"
#include "codec/lossless/tile_coder.hpp"

namespace widelane::WL_LEVEL {

u32 encode_panels(const Layout& layout, u32 tile, const std::byte* tensor, std::byte* chunk) {
  PanelEncoding room;
  return encode_tile(PanelRows(layout, const_cast<std::byte*>(tensor), tile),
                     PanelEncoder(layout, bounded::kEncodingTables.codes, &room), chunk);
}

bool decode_panels(const Layout& layout, u32 tile, const Chunk& chunk, std::byte* tensor) {
  const PanelRows rows(layout, tensor, tile);
  WordReader words;
  if (has_planes(chunk)) {
    PlaneDecoding room;
    return decode_tile(chunk, PlaneDecoder{&room}, words, rows);
  }
  PanelDecoding room;
  return decode_tile(chunk, PanelDecoder(layout.encoding, bounded::kDecodingTables.slots, &room),
                     words, rows);
}

}  // namespace widelane::WL_LEVEL
