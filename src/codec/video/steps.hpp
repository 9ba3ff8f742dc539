// The steps that convert between tensors and pictures. steps.cu queues them on a GPU, and
// steps_absent.cpp stands in for it in a build without CUDA.
#pragma once

#include <variant>

#include "codec/video/images.hpp"
#include "codec/video/rows.hpp"
#include "codec/video/tiles.hpp"

namespace widelane::video {

/// A step is a function object that is called once for every index below a count.
using Step = std::variant<MeasureTiles, PaintTiles, ReadTiles, MeasureImages, PaintImage, ReadImage,
                          CopyRows, SpoilRows>;

void queue_step(const Step& step, u32 count, Stream stream);

}  // namespace widelane::video
