#include "format/clips.hpp"

#include "core/dtype.hpp"
#include "format/layout.hpp"

namespace widelane {
namespace {

constexpr u64 kPlanes = 3;
constexpr u64 kLeastImageSide = 32;
constexpr u64 kMostImageChannels = 4;
constexpr u64 kMostClipImages = 64;
constexpr u64 kMostClipSamples = 1 << 27;

constexpr u32 kMostStrips = kLargestTilePicture.width / kClipRow;
constexpr u32 kMostLines = kLargestTilePicture.height;
constexpr u32 kCodingBlock = 32;

PictureFormat picture_for(u32 width, u32 height, DType dtype) {
  const auto side = [](u32 size) { return greater(size + size % 2, kLeastPictureSide); };
  return {side(width), side(height), size_of(dtype) == 1 ? 8U : 10U};
}

}  // namespace

u64 Clip::least_bytes(u32 number_bytes) const {
  return pad16(ceil_div(u64{rows()} * kClipRow * number_bytes, kMostExpansion));
}

u64 Clip::most_bytes(u32 number_bytes) const {
  return ClipParts(*this, number_bytes, {rows(), static_cast<u32>(most_stream_bytes())}).end;
}

Clips::Clips(DType dtype, const Shape& shape, const Tiling& tiling) {
  first_.tiling = tiling;
  if (find_images(dtype, shape)) {
    cut_images();
    first_.format = picture_for(first_.region.width, first_.region.height, dtype);
    const u64 most = lesser(kMostClipImages, kMostClipSamples / kPlanes / first_.format.pixels());
    runs_ = ceil_div(images_, most);
    first_.pictures = ceil_div(images_, runs_);
  } else {
    cut_tiles();
  }
}

bool Clips::find_images(DType dtype, const Shape& shape) {
  const auto back = [&](std::size_t k) -> u64 { return k < shape.size() ? shape.rbegin()[k] : 1; };
  const u64 numbers = size_of(dtype, shape) / size_of(dtype);
  const bool interleaved = back(0) <= kMostImageChannels;
  width_ = back(interleaved ? 1 : 0);
  height_ = back(interleaved ? 2 : 1);
  channels_ = interleaved ? back(0) : back(2) == kPlanes ? kPlanes : 1;
  if (numbers == 0 || lesser(width_, height_) < kLeastImageSide ||
      !(interleaved || is_integer(dtype))) {
    return false;
  }
  Region& region = first_.region;
  region.image_stride = height_ * width_ * channels_;
  region.pixel_stride = interleaved ? channels_ : 1;
  region.line_stride = width_ * region.pixel_stride;
  region.channel_stride = interleaved ? 1 : height_ * width_;
  images_ = numbers / region.image_stride;
  return true;
}

void Clips::cut_images() {
  across_ = ceil_div<u64>(width_, kMostPictureSide);
  down_ = ceil_div<u64>(height_, kMostPictureSide);
  layers_ = ceil_div(channels_, kPlanes);
  first_.region.width = ceil_div(width_, across_);
  first_.region.height = ceil_div(height_, down_);
}

void Clips::cut_tiles() {
  const Tiling& tiling = first_.tiling;
  runs_ = ceil_div<u64>(tiling.tiles(),
                        kPlanes * kMostStrips * kMostLines / greater(tiling.band_rows, 1U));
  first_.pictures = 1;
  first_.tiles = ceil_div<u64>(tiling.tiles(), runs_);
  const u32 lines = ceil_div<u32>(first_.rows(), kPlanes);
  const u32 strips = greater(ceil_div(lines, kMostLines), ceil_div(kLeastPictureSide, kClipRow));
  const u32 height = greater(ceil_div(lines, strips), kLeastPictureSide);
  first_.format = {strips * kClipRow, ceil_div(height, kCodingBlock) * kCodingBlock, 10};
}

Clip Clips::operator[](u32 number) const {
  Clip clip = first_;
  if (!clip.holds_images()) {
    clip.first_tile = number * first_.tiles;
    clip.tiles = lesser(first_.tiles, clip.tiling.tiles() - clip.first_tile);
    return clip;
  }
  Region& region = clip.region;
  const u64 channel = number % layers_ * kPlanes;
  const u64 x = number / layers_ % across_ * region.width;
  const u64 y = number / layers_ / across_ % down_ * region.height;
  const u64 image = number / layers_ / across_ / down_ * clip.pictures;
  region.first = image * region.image_stride + y * region.line_stride + x * region.pixel_stride +
                 channel * region.channel_stride;
  region.channels = lesser(kPlanes, channels_ - channel);
  region.width = lesser<u64>(region.width, width_ - x);
  region.height = lesser<u64>(region.height, height_ - y);
  clip.pictures = lesser<u64>(clip.pictures, images_ - image);
  return clip;
}

std::string encoders_named_in(const Frame& frame) {
  const Layout layout = Layout::of(frame.info());
  const auto has = [&](HevcEncoder encoder) {
    for (u32 i = 0; i < layout.chunks && layout.coder == Coder::kClips; ++i) {
      const auto chunk = layout.chunk_in(frame.data(), i);
      if (chunk.size() >= sizeof(ClipHead) && load<ClipHead>(chunk.data()).encoder == encoder)
        return true;
    }
    return false;
  };
  if (has(HevcEncoder::kNvenc)) return has(HevcEncoder::kX265) ? "NVENC and x265" : "NVENC";
  return has(HevcEncoder::kX265) ? "x265" : "";
}

}  // namespace widelane
