// Built once for each CpuLevel, with WL_LEVEL set to its name. The linker keeps one copy of an
// inline function, so code here may call only what is in that namespace or is always inlined.
#include "codec/cpu_kernels.hpp"

#include "codec/bounded/cpu.hpp"
#include "codec/calibrated/coder.hpp"
#include "codec/fixed/decoder.hpp"
#include "codec/fixed/encoder.hpp"
#include "codec/lossless/floats_cpu.hpp"

namespace widelane::WL_LEVEL {
namespace {

u32 encode_lossless(const Layout& layout, const Tile& tile, const std::byte* numbers,
                    std::byte* chunk) {
  const TileRows rows{const_cast<std::byte*>(numbers), tile, layout.number_bytes};
  if (layout.has_strings()) {
    return lossless::with_float(layout.number, [&]<Number kNumber>() {
      return encode_tile(rows, FloatTileEncoder<kNumber>{}, chunk);
    });
  }
  PlaneEncoding room;
  return encode_tile(rows, PlaneEncoder{&room}, chunk);
}

bool decode_lossless(const Layout& layout, const Tile& tile, const Chunk& chunk,
                     std::byte* numbers) {
  const TileRows rows{numbers, tile, layout.number_bytes};
  if (layout.has_strings()) {
    return lossless::with_float(
        layout.number, [&]<Number kNumber>() { return decode_float_tile<kNumber>(chunk, rows); });
  }
  WordReader words;
  PlaneDecoding room;
  return decode_tile(chunk, PlaneDecoder{&room}, words, rows);
}

void encode_fixed(const Layout& layout, const Tile& tile, const std::byte* numbers,
                  std::byte* chunk) {
  FixedEncoding room;
  fixed::with_float(layout.number, [&]<class Float>(Float) {
    encode_fixed_tile<Float>(layout, tile, numbers,
                             fixed::kTables.nearest + fixed::nearest_start(layout.bits), chunk,
                             room);
  });
}

void decode_fixed(const Layout& layout, const Tile& tile, const std::byte* chunk,
                  std::byte* numbers) {
  fixed::with_float(layout.number, [&]<class Float>(Float) {
    decode_fixed_tile<Float>(layout, tile, chunk,
                             fixed::kTables.levels + fixed::levels_start(layout.bits), numbers);
  });
}

u32 encode_calibrated(const calibrated::Section& section, u32 i, std::byte* chunk) {
  return encode_coefficients<float>(section, i, section.tables->codes, chunk);
}

bool decode_calibrated(const calibrated::Section& section, u32 i, const Chunk& chunk) {
  WordReader words;
  const auto emit = [&](float* to, const Lanes& values, const Lanes& spread_bits) {
    std::int32_t integers[kLanes];
    float spreads[kLanes];
    memcpy(integers, &values, sizeof integers);
    memcpy(spreads, &spread_bits, sizeof spreads);
    for (u32 lane = 0; lane < kLanes; ++lane) {
      to[lane] = static_cast<float>(integers[lane]) * section.step_at(spreads[lane]);
    }
  };
  return decode_coefficients<float>(section, i, chunk, section.tables->slots, words, emit);
}

}  // namespace

const CpuKernels kKernels{encode_lossless, decode_lossless, encode_panels,     decode_panels,
                          encode_fixed,    decode_fixed,    encode_calibrated, decode_calibrated};

}  // namespace widelane::WL_LEVEL
