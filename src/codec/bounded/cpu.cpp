// Built once for each CpuLevel, under the rules at the top of codec/cpu_kernels.cpp.
#include "codec/bounded/cpu.hpp"

#include "codec/bounded/decoder.hpp"
#include "codec/bounded/encoder.hpp"
#include "codec/lossless/tile_coder.hpp"

namespace widelane::WL_LEVEL {

u32 encode_panels(const Job& job, u32 i, std::byte* chunk) {
  PanelEncoding room;
  return encode_tile(PanelRows(job.layout, job.tensor, job.first + i),
                     PanelEncoder(job.layout, bounded::kEncodingTables.codes, &room), chunk);
}

bool decode_panels(const Job& job, u32 i, const Chunk& chunk) {
  const PanelRows rows(job.layout, job.tensor, job.first + i);
  WordReader words;
  if (has_planes(chunk)) {
    PlaneDecoding room;
    return decode_tile(chunk, PlaneDecoder{&room}, words, rows);
  }
  PanelDecoding room;
  return decode_tile(
      chunk, PanelDecoder(job.layout.encoding, bounded::kDecodingTables.slots, &room), words, rows);
}

}  // namespace widelane::WL_LEVEL
