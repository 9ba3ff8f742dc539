// Built once for each CpuLevel, under the rules at the top of codec/cpu_kernels.cpp.
#include "codec/bounded/cpu.hpp"

#include "codec/bounded/decoder.hpp"
#include "codec/bounded/encoder.hpp"
#include "codec/lossless/tile_coder.hpp"

namespace widelane::WL_LEVEL {
namespace {

// These choose the class of levels late, so that the code around them exists once.
struct AnyEncoder {
  const Layout& layout;

  u32 encode(const PanelRows& rows, std::byte* chunk) const {
    PlaneEncoding room;
    return with_levels(layout.number_bytes, layout.encoding, [&]<class Levels>() {
      return PanelEncoder<Levels>(layout, bounded::kEncodingTables.codes, &room)
          .encode(rows, chunk);
    });
  }
};

struct AnyDecoder {
  const Layout& layout;

  bool decode(const std::byte* chunk, const ChunkHead& head, RansDecoder& decoder,
              const PanelRows& rows) const {
    return with_levels(layout.number_bytes, layout.encoding, [&]<class Levels>() {
      return PanelDecoder<Levels>(layout.encoding, bounded::kDecodingTables.slots)
          .decode(chunk, head, decoder, rows);
    });
  }
};

}  // namespace

u32 encode_panels(const Layout& layout, u32 tile, const std::byte* tensor, std::byte* chunk) {
  return encode_tile(PanelRows(layout, const_cast<std::byte*>(tensor), tile), AnyEncoder{layout},
                     chunk);
}

bool decode_panels(const Layout& layout, u32 tile, const Chunk& chunk, std::byte* tensor) {
  const PanelRows rows(layout, tensor, tile);
  WordReader words;
  if (!has_planes(chunk)) return decode_tile(chunk, AnyDecoder{layout}, words, rows);
  PlaneDecoding room;
  return decode_tile(chunk, PlaneDecoder{&room}, words, rows);
}

}  // namespace widelane::WL_LEVEL
