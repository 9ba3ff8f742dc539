// Keeps the SMs from a model for the microseconds between two queued encodings.
//
// The encodings of one stream run one after another. As the blocks of one end, a model's next
// kernel would take the GPU, and only one transfer would be coded in each pause.
#pragma once

#include "widelane/tensor.hpp"

namespace widelane {

/// For the current device.
class Bridge {
 public:
  Bridge();

  /// Its priority is just below the coders', so its blocks take the SMs as a coder leaves them.
  void launch(Stream stream) const;

 private:
  unsigned blocks_ = 0;
};

}  // namespace widelane
