// Keeps the SMs from a model for the microseconds between two queued encodings.
//
// An encoding follows its stream, which waits until the one before it has read its source. In that
// gap a model's next kernel would take the GPU, and only one transfer would be coded in each pause.
#pragma once

#include "widelane/tensor.hpp"

namespace widelane {

/// For the current device, and never destroyed.
class Bridge {
 public:
  Bridge();

  /// Its priority is just below the coders', so its blocks take the SMs as a coder leaves them.
  [[nodiscard]] Stream stream() const { return stream_; }
  void launch() const;

 private:
  Stream stream_;
  int blocks_ = 0;
};

}  // namespace widelane
