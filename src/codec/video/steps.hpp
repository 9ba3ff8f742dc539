// The work between tensors and pictures. It is queued on a GPU by steps.cu, or by steps_absent.cpp
// in a build without CUDA.
#pragma once

#include <variant>

#include "codec/video/images.hpp"
#include "codec/video/rows.hpp"
#include "codec/video/tiles.hpp"

namespace widelane::video {

/// Each is called with every number below a count.
using Step = std::variant<MeasureTiles, PaintTiles, ReadTiles, MeasureImages, PaintImage, ReadImage,
                          CopyRows, SpoilRows>;

void queue_step(const Step& step, u32 count, Stream stream);

}  // namespace widelane::video
