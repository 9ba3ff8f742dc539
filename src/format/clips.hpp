// How `video` cuts a tensor into clips. Each is one chunk of a frame, with an HEVC stream of its
// own. docs/video-format.md describes them.
#pragma once

#include <string>

#include "format/tiling.hpp"
#include "widelane/frame.hpp"

namespace widelane {

inline constexpr int kMostQp = 51;
/// The picture sizes that both NVENC and NVDEC accept.
inline constexpr u32 kLeastPictureSide = 144;
inline constexpr u32 kMostPictureSide = 4096;
/// The numbers in a row of a clip. A row is the unit that can be stored exactly, outside the video.
inline constexpr u32 kClipRow = kTileColumns;

/// A 4:4:4 picture: three planes, each of this size.
struct PictureFormat {
  u32 width = 0;
  u32 height = 0;
  u32 depth = 0;  ///< 8 or 10 bits.

  bool operator==(const PictureFormat&) const = default;
  [[nodiscard]] WL_INLINE u32 pixels() const { return width * height; }
  [[nodiscard]] WL_INLINE u32 sample_bytes() const { return depth > 8 ? 2 : 1; }
  [[nodiscard]] WL_INLINE int middle() const { return 1 << (depth - 1); }
  [[nodiscard]] WL_INLINE int highest() const { return (1 << depth) - 1; }
};

/// Pictures of tiles are kept this small so that a tensor of a few MiB can occupy several engines.
inline constexpr PictureFormat kLargestTilePicture{1024, 512, 10};

/// The same rectangle in each of a run of images, with up to three channels. Strides are in
/// numbers.
struct Region {
  u64 first;
  u64 image_stride;
  u64 line_stride;
  u64 channel_stride;
  u64 pixel_stride;
  u32 width;
  u32 height;
  u32 channels;

  [[nodiscard]] WL_INLINE u32 rows_in_line() const { return ceil_div(width, kClipRow); }
  [[nodiscard]] WL_INLINE u64 index_of(u32 image, u32 channel, u32 y, u32 x) const {
    return first + image * image_stride + channel * channel_stride + y * line_stride +
           x * pixel_stride;
  }
};

struct ClipRow {
  u64 first;
  u64 stride;
  u32 count;  ///< The numbers in the row, which may be none.
};

/// Either a run of tiles in one picture, or a region of images with a picture for each.
struct Clip {
  PictureFormat format;
  u32 pictures;
  Tiling tiling;
  u32 first_tile;
  u32 tiles;
  Region region;

  [[nodiscard]] WL_INLINE bool holds_images() const { return tiles == 0; }
  [[nodiscard]] WL_INLINE u32 rows() const {
    if (!holds_images()) return tiles * tiling.band_rows;
    return pictures * region.channels * region.height * region.rows_in_line();
  }
  [[nodiscard]] WL_INLINE ClipRow row(u32 number) const {
    if (holds_images()) {
      const u32 x = number % region.rows_in_line() * kClipRow;
      const u32 line = number / region.rows_in_line();
      const u32 plane = line / region.height;
      return {region.index_of(plane / region.channels, plane % region.channels,
                              line % region.height, x),
              region.pixel_stride, lesser(+kClipRow, region.width - x)};
    }
    const Tile tile = tiling.tile(first_tile + number / tiling.band_rows);
    const u32 own = number % tiling.band_rows;
    return {tile.first + own * tile.stride, 1, own < tile.rows ? tile.columns_in(own) : 0};
  }

  /// A tile's table has its columns' means, and then their steps.
  WL_INLINE static u32 tile_table_bytes(u32 number_bytes) { return kClipRow * (number_bytes + 2); }
  /// The size of the clip's table. For images it holds each channel's lowest value and step.
  [[nodiscard]] u32 table_bytes(u32 number_bytes) const {
    return holds_images() ? 32 : tiles * tile_table_bytes(number_bytes);
  }
  [[nodiscard]] u64 most_stream_bytes() const { return pictures * most_picture_bytes(format); }
  /// A chunk is padded to at least this size, so that a forged header cannot make a reader allocate
  /// without limit.
  [[nodiscard]] u64 least_bytes(u32 number_bytes) const;
  [[nodiscard]] u64 most_bytes(u32 number_bytes) const;

  /// An upper bound for one coded picture: more than white noise takes at QP 0.
  static u64 most_picture_bytes(const PictureFormat& format) {
    return u64{format.pixels()} * 6 + 4096;
  }
};

enum class HevcEncoder : u8 { kNone, kX265, kNvenc };

/// The start of a chunk. It is followed by the table, the indices of the exact rows, those rows,
/// and the HEVC stream.
struct ClipHead {
  u32 exact_rows = 0;
  u32 stream_bytes = 0;
  HevcEncoder encoder = HevcEncoder::kNone;
  u8 zeros[7] = {};
};

/// The byte offsets in a chunk of the parts that follow its ClipHead.
struct ClipParts {
  u64 table = sizeof(ClipHead);
  u64 list, exact, stream, end;

  ClipParts(const Clip& clip, u32 number_bytes, const ClipHead& head)
      : list(table + clip.table_bytes(number_bytes)),
        exact(list + pad16(head.exact_rows * sizeof(u32))),
        stream(exact + u64{head.exact_rows} * kClipRow * number_bytes),
        end(greater(pad16(stream + head.stream_bytes), clip.least_bytes(number_bytes))) {}
};

class Clips {
 public:
  /// `shape` has the channel axis last. `tiling` is used unless that shape is one of images.
  Clips(DType dtype, const Shape& shape, const Tiling& tiling);

  /// The number of clips. An empty tensor has one, with no rows. No clip is larger than the first.
  [[nodiscard]] u32 count() const { return static_cast<u32>(runs_ * across_ * down_ * layers_); }
  [[nodiscard]] Clip operator[](u32 number) const;

 private:
  bool find_images(DType dtype, const Shape& shape);
  void cut_images();
  void cut_tiles();

  Clip first_{};
  u64 images_ = 0, height_ = 0, width_ = 0, channels_ = 0;
  u64 runs_ = 1, across_ = 1, down_ = 1, layers_ = 1;
};

/// The clips of a frame whose codec is `video`, and has been through settle_codec().
Clips clips_of(const FrameInfo& info);
/// The encoders that wrote the HEVC streams of a frame in host memory: "NVENC", "x265" or "NVENC
/// and x265". The result is empty if the frame has no stream.
std::string encoders_named_in(const Frame& frame);

}  // namespace widelane
