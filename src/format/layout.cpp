#include "format/layout.hpp"

#include <algorithm>
#include <utility>

#include "format/clips.hpp"
#include "format/fixed_chunk.hpp"

namespace widelane {
namespace {

Tiling tiling_of(const FrameInfo& info, const DTypeTraits& traits) {
  const std::size_t rank = info.shape.size();
  const std::size_t channel_axis = info.codec.channel_axis < 0 ? rank - 1 : info.codec.channel_axis;
  u64 groups = 1;
  u64 rows = 1;
  u64 channels = traits.bytes / traits.number_bytes;
  for (std::size_t axis = 0; axis < rank; ++axis) {
    const u64 size = info.shape[axis];
    if (axis == channel_axis) {
      channels *= size;
    } else if (axis > channel_axis + 1) {
      rows *= size;  // All the axes behind a named channel axis are rows: H and W of NCHW.
    } else {
      groups *= std::exchange(rows, size);
    }
  }
  if (info.codec.kind != Codec::Kind::kLossless) return fixed_tiling(groups, rows, channels);
  u32 most_rows = kMaxTileRows;
  if (traits.number != Number::kOpaque) {
    most_rows = kMostFloatTileBytes / (kTileColumns * traits.number_bytes);
    if (groups * rows * channels <= kSmallFloatTensor)
      most_rows = lesser(most_rows, kSmallFloatTileRows);
  }
  return lossless_tiling(groups, rows, channels, most_rows);
}

Shape coded_shape(const FrameInfo& info) {
  Shape shape = info.shape;
  if (info.codec.channel_axis >= 0) {
    const auto axis = shape.begin() + info.codec.channel_axis;
    std::rotate(axis, axis + 1, shape.end());
  }
  return shape;
}

}  // namespace

FrameInfo frame_info(const Codec& codec, DType dtype, const Shape& shape) {
  size_of(dtype, shape);
  return {settle_codec(codec, dtype, shape), dtype, shape};
}

Clips clips_of(const FrameInfo& info) {
  return {info.dtype, coded_shape(info), tiling_of(info, traits_of(info.dtype))};
}

Layout Layout::of(const FrameInfo& info) {
  const DTypeTraits& traits = traits_of(info.dtype);
  Layout layout{};
  layout.header = write_header(info);
  layout.tensor_bytes = size_of(info.dtype, info.shape);
  layout.nan = traits.nan;
  layout.number_bytes = traits.number_bytes;
  layout.bits = info.codec.bits;
  layout.number = traits.number;
  layout.kind = info.codec.kind;
  if (layout.kind == Codec::Kind::kRaw) {
    layout.chunks = greater<u64>(ceil_div<u64>(layout.tensor_bytes, kRawChunkBytes), 1);
    layout.chunk_bytes = kRawChunkBytes;
    return layout;
  }
  if (layout.kind == Codec::Kind::kVideo) {
    const Clips clips = clips_of(info);
    layout.chunks = clips.count();
    layout.chunk_bytes = clips[0].most_bytes(layout.number_bytes);
    return layout;
  }
  if (const auto encoding = encoding_of(info.dtype); encoding && is_in_panels(info)) {
    layout.in_panels = true;
    layout.encoding = *encoding;
    layout.bound = info.codec.bound;
    layout.paneling = Paneling::of(coded_shape(info));
    layout.chunks = layout.paneling.tiles();
    layout.chunk_bytes = pad16(layout.paneling.most_tile_numbers() * layout.number_bytes);
    return layout;
  }
  layout.tiling = tiling_of(info, traits);
  layout.chunks = layout.tiling.tiles();
  layout.chunk_bytes = layout.kind == Codec::Kind::kFixed
                           ? FixedChunk::of(layout.tiling, layout.number_bytes, layout.bits).bytes
                           : layout.tiling.band_rows * kTileColumns * layout.number_bytes;
  return layout;
}

bool Layout::is_exact() const {
  return kind == Codec::Kind::kRaw || kind == Codec::Kind::kLossless;
}

u64 Layout::chunk_start(u32 chunk) const {
  if (chunk == chunks) return tensor_bytes;
  if (is_verbatim()) return u64{chunk} * kRawChunkBytes;
  return tiling.tile(chunk).first * number_bytes;
}

u32 Layout::chunks_per_band() const { return has_windows() && !is_verbatim() ? tiling.strips : 1; }

u64 Layout::band_bytes() const {
  if (is_verbatim() || kind == Codec::Kind::kVideo) return chunk_bytes;
  const u64 numbers = in_panels ? paneling.most_tile_numbers()
                                : u64{tiling.strips} * tiling.band_rows * kTileColumns;
  return greater<u64>(numbers * number_bytes, 1);
}

std::size_t max_frame_bytes(const Codec& codec, DType dtype, const Shape& shape) {
  return Layout::of(frame_info(codec, dtype, shape)).max_frame_bytes();
}

}  // namespace widelane
