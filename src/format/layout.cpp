#include "format/layout.hpp"

#include <algorithm>
#include <cassert>
#include <utility>

#include "format/clips.hpp"
#include "format/codec_traits.hpp"
#include "format/fixed_chunk.hpp"

namespace widelane {
namespace {

/// A tensor's numbers as `groups` matrices of `rows` by `channels`.
struct Matrices {
  u64 groups, rows, channels;
};

Matrices matrices_of(const FrameInfo& info) {
  const DTypeTraits& traits = traits_of(info.dtype);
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
      rows *= size;  // All axes after a named channel axis are rows, as H and W of NCHW.
    } else {
      groups *= std::exchange(rows, size);
    }
  }
  return {groups, rows, channels};
}

Tiling lossy_tiling_of(const FrameInfo& info) {
  const auto [groups, rows, channels] = matrices_of(info);
  return fixed_tiling(groups, rows, channels);
}

Tiling plane_tiling_of(const FrameInfo& info) {
  const auto [groups, rows, channels] = matrices_of(info);
  return lossless_tiling(groups, rows, channels, kMaxTileRows);
}

Tiling float_tiling_of(const FrameInfo& info) {
  const auto [groups, rows, channels] = matrices_of(info);
  u32 most_rows = kMostFloatTileBytes / (kTileColumns * traits_of(info.dtype).number_bytes);
  if (groups * rows * channels <= kSmallFloatTensor)
    most_rows = lesser(most_rows, kSmallFloatTileRows);
  return lossless_tiling(groups, rows, channels, most_rows);
}

/// Sets the tiling, and chunks that are at most as large as their tiles.
void cut_into_tiles(Layout& layout, const Tiling& tiling) {
  layout.tiling = tiling;
  layout.chunks = tiling.tiles();
  layout.chunk_bytes = tiling.band_rows * kTileColumns * layout.number_bytes;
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
  return {info.dtype, coded_shape(info), lossy_tiling_of(info)};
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
  layout.coder = coder_of(info);
  switch (layout.coder) {
    case Coder::kRaw:
      layout.chunks = raw_chunks(layout.tensor_bytes);
      layout.chunk_bytes = kRawChunkBytes;
      break;
    case Coder::kFixed:
      cut_into_tiles(layout, lossy_tiling_of(info));
      layout.chunk_bytes = FixedChunk::of(layout.tiling, layout.number_bytes, layout.bits).bytes;
      break;
    case Coder::kFloats:
      cut_into_tiles(layout, float_tiling_of(info));
      break;
    case Coder::kFloat8:
      cut_into_tiles(layout, float8_tiling(layout.tensor_bytes));
      break;
    case Coder::kPlanes:
      cut_into_tiles(layout, plane_tiling_of(info));
      break;
    case Coder::kPanels:
      layout.in_panels = true;
      layout.encoding = encoding_of(info.dtype).value_or(Encoding{});
      layout.bound = info.codec.bound;
      layout.paneling = Paneling::of(coded_shape(info));
      layout.chunks = layout.paneling.tiles();
      layout.chunk_bytes = pad16(layout.paneling.most_tile_numbers() * layout.number_bytes);
      break;
    case Coder::kClips: {
      const Clips clips = clips_of(info);
      layout.chunks = clips.count();
      layout.chunk_bytes = clips[0].most_bytes(layout.number_bytes);
      break;
    }
  }
  return layout;
}

bool Layout::is_exact() const { return traits_of(kind).loss == Loss::kNever; }

u64 Layout::chunk_start(u32 chunk) const {
  assert(has_windows() && chunk <= chunks);
  if (chunk == chunks) return tensor_bytes;
  if (is_verbatim()) return u64{chunk} * kRawChunkBytes;
  return tiling.tile(chunk).first * number_bytes;
}

u32 Layout::chunks_per_band() const { return has_windows() && !is_verbatim() ? tiling.strips : 1; }

u64 Layout::band_bytes() const {
  u64 bytes = 0;
  switch (coder) {
    case Coder::kRaw:
    case Coder::kClips:  // A clip's chunk has space to keep all of its rows exact.
      bytes = chunk_bytes;
      break;
    case Coder::kFixed:
    case Coder::kFloats:
    case Coder::kFloat8:
    case Coder::kPlanes:
      bytes = u64{tiling.strips} * tiling.band_rows * kTileColumns * number_bytes;
      break;
    case Coder::kPanels:
      bytes = u64{paneling.most_tile_numbers()} * number_bytes;
      break;
  }
  return greater<u64>(bytes, 1);
}

std::size_t max_frame_bytes(const Codec& codec, DType dtype, const Shape& shape) {
  return Layout::of(frame_info(codec, dtype, shape)).max_frame_bytes();
}

}  // namespace widelane
