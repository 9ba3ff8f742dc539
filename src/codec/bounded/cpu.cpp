// Built once for each CpuLevel, under the rules at the top of codec/cpu_kernels.cpp.
#include "codec/bounded/cpu.hpp"

#include "codec/bounded/decoder.hpp"
#include "codec/bounded/encoder.hpp"
#include "codec/lossless/tile_coder.hpp"

namespace widelane::WL_LEVEL {

u32 encode_panels(const Job& job, u32 i, std::byte* chunk) {
  PanelEncoding workspace;
  return encode_tile(PanelRows(job.layout, job.tensor, job.first + i),
                     PanelEncoder(job.layout, bounded::kEncodingTables.codes, &workspace), chunk);
}

bool decode_panels(const Job& job, u32 i, const Chunk& chunk) {
  const PanelRows rows(job.layout, job.tensor, job.first + i);
  WordReader words;
  if (has_planes(chunk)) {
    PlaneDecoding workspace;
    return decode_tile(chunk, PlaneDecoder{&workspace}, words, rows);
  }
  PanelDecoding workspace;
  return decode_tile(chunk,
                     PanelDecoder(job.layout.encoding, bounded::kDecodingTables.slots, &workspace),
                     words, rows);
}

}  // namespace widelane::WL_LEVEL
