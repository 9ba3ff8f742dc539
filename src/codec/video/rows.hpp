// The rows of a clip that do not go through its pictures.
#pragma once

#include "codec/job.hpp"
#include "codec/video/planes.hpp"

namespace widelane::video {

/// Runs for every column of every exact row, and copies it between the tensor and the chunk. Each
/// row is stored padded to 64 numbers.
struct CopyRows {
  Clip clip;
  Numbers tensor;
  const u32* list;
  std::byte* rows;
  Direction direction;

  WL_INLINE void operator()(u32 i) const {
    const ClipRow row = clip.row(load<u32>(list + i / kClipRow));
    const Numbers stored{rows, tensor.dtype};
    const u32 column = i % kClipRow;
    const u64 index = row.first + column * row.stride;
    if (direction == Direction::kEncode) {
      if (column < row.count) {
        stored.copy(i, tensor.at(index));
      } else {
        stored.put(i, 0);
      }
    } else if (column < row.count) {
      tensor.copy(index, stored.at(i));
    }
  }
};

/// Runs for every row of a clip that cannot be restored, and fills it with `nan`.
struct SpoilRows {
  Clip clip;
  Numbers tensor;
  u64 nan;

  WL_INLINE void operator()(u32 number) const {
    const ClipRow row = clip.row(number);
    for (u32 i = 0; i < row.count; ++i) {
      tensor.copy(row.first + i * row.stride, reinterpret_cast<const std::byte*>(&nan));
    }
  }
};

}  // namespace widelane::video
