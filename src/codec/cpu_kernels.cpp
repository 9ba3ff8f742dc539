// This file is compiled once for each CpuLevel, with WL_LEVEL set to the level's name. The linker
// keeps only one copy of an inline function, which might use instructions that the machine lacks.
// So code here may call only functions that are in that namespace or are always inlined.
#include "codec/cpu_kernels.hpp"

#include "codec/bounded/cpu.hpp"
#include "codec/calibrated/coder.hpp"
#include "codec/fixed/decoder.hpp"
#include "codec/fixed/encoder.hpp"
#include "codec/lossless/floats_cpu.hpp"

namespace widelane::WL_LEVEL {
namespace {

TileRows rows_of(const Job& job, u32 i) {
  const Tile tile = job.tile(i);
  return {job.numbers_of(tile), tile, job.layout.number_bytes};
}

u32 encode_floats(const Job& job, u32 i, std::byte* chunk) {
  const TileRows rows = rows_of(job, i);
  return lossless::with_float(job.layout.number, [&]<Number kNumber>() {
    return encode_tile(rows, FloatTileEncoder<kNumber>{}, chunk);
  });
}

bool decode_floats(const Job& job, u32 i, const Chunk& chunk) {
  const TileRows rows = rows_of(job, i);
  return lossless::with_float(
      job.layout.number, [&]<Number kNumber>() { return decode_float_tile<kNumber>(chunk, rows); });
}

ByteRun bytes_of(const Job& job, u32 i) {
  const Tile tile = job.tile(i);
  return {job.numbers_of(tile), tile.numbers()};
}

u32 encode_float8(const Job& job, u32 i, std::byte* chunk) {
  return encode_tile(bytes_of(job, i).as_row(), Float8TileEncoder{}, chunk);
}

bool decode_float8(const Job& job, u32 i, const Chunk& chunk) {
  return decode_float8_tile(chunk, bytes_of(job, i));
}

u32 encode_planes(const Job& job, u32 i, std::byte* chunk) {
  PlaneEncoding workspace;
  return encode_tile(rows_of(job, i), PlaneEncoder{&workspace}, chunk);
}

bool decode_planes(const Job& job, u32 i, const Chunk& chunk) {
  WordReader words;
  PlaneDecoding workspace;
  return decode_tile(chunk, PlaneDecoder{&workspace}, words, rows_of(job, i));
}

u32 encode_fixed(const Job& job, u32 i, std::byte* chunk) {
  const Layout& layout = job.layout;
  const Tile tile = job.tile(i);
  FixedEncoding workspace;
  fixed::with_float(layout.number, [&]<class Float>(Float) {
    encode_fixed_tile<Float>(layout, tile, job.numbers_of(tile),
                             fixed::kTables.nearest + fixed::nearest_start(layout.bits), chunk,
                             workspace);
  });
  return layout.chunk_bytes;
}

bool decode_fixed(const Job& job, u32 i, const Chunk& chunk) {
  const Layout& layout = job.layout;
  const Tile tile = job.tile(i);
  fixed::with_float(layout.number, [&]<class Float>(Float) {
    decode_fixed_tile<Float>(layout, tile, chunk.bytes,
                             fixed::kTables.levels + fixed::levels_start(layout.bits),
                             job.numbers_of(tile));
  });
  return true;  // Any bytes are a valid chunk.
}

u32 encode_calibrated(const calibrated::Section& section, u32 i, std::byte* chunk) {
  return encode_coefficients<float>(section, i, section.tables->codes, chunk);
}

bool decode_calibrated(const calibrated::Section& section, u32 i, const Chunk& chunk) {
  WordReader words;
  const auto emit = [](float* to, const Lanes& values, const Lanes& spread_bits, float step) {
    std::int32_t integers[kLanes];
    float spreads[kLanes];
    memcpy(integers, &values, sizeof integers);
    memcpy(spreads, &spread_bits, sizeof spreads);
    for (u32 lane = 0; lane < kLanes; ++lane) {
      to[lane] = static_cast<float>(integers[lane]) * calibrated::step_at(step, spreads[lane]);
    }
  };
  return decode_coefficients<float>(section, i, chunk, section.tables->slots, words, emit);
}

}  // namespace

const CpuKernels kKernels{
    .encode_fixed = encode_fixed,
    .decode_fixed = decode_fixed,
    .encode_floats = encode_floats,
    .decode_floats = decode_floats,
    .encode_float8 = encode_float8,
    .decode_float8 = decode_float8,
    .encode_planes = encode_planes,
    .decode_planes = decode_planes,
    .encode_panels = encode_panels,
    .decode_panels = decode_panels,
    .encode_calibrated = encode_calibrated,
    .decode_calibrated = decode_calibrated,
};

}  // namespace widelane::WL_LEVEL
