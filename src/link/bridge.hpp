// Keeps the SMs from a model for the microseconds between two queued encodings.
//
// An encoding follows its stream, which waits until the one before it has read its source. In that
// gap a model's next kernel would take the GPU, and only one transfer would be coded in each pause.
#pragma once

#include "widelane/tensor.hpp"

namespace widelane {

/// `stream` has a priority just below the coders', so its blocks take the SMs as a coder leaves
/// them.
void launch_bridge(Stream stream);

}  // namespace widelane
