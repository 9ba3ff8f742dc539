// What the tests of `video` share.
#pragma once

#include <cmath>
#include <fstream>

#include "codec/video/engines.hpp"
#include "codec/video/planes.hpp"
#include "format/checksum.hpp"
#include "format/layout.hpp"
#include "kit/relative_error.hpp"
#include "samples.hpp"

namespace widelane::test {

inline Codec video_at(int qp, int channel_axis = -1) {
  return {.kind = Codec::Kind::kVideo, .channel_axis = channel_axis, .qp = qp};
}

/// Waves along every axis, from 8 to 120, which any dtype holds. `phase` moves them.
inline Sample waves(DType dtype, const Shape& shape, double phase = 0) {
  Sample sample{dtype, shape, Bytes(size_of(dtype, shape))};
  const video::Numbers numbers{sample.bytes.data(), dtype};
  for (u64 i = 0; i < sample.bytes.size() / size_of(dtype); ++i) {
    double angle = phase;
    u64 rest = i;
    for (auto size = shape.rbegin(); size != shape.rend(); rest /= *size++) {
      angle += static_cast<double>(rest % *size) / (*size <= 4 ? 0.7 : 11);
    }
    numbers.put(i, static_cast<float>(64 + 56 * std::sin(angle)));
  }
  return sample;
}

inline double loss_of(const Sample& sample, const Bytes& restored) {
  return bench::error_of(sample, restored).value();
}

/// The video code is the same at every CPU level.
class OnEachDevice : public Everywhere {
 protected:
  void TearDown() override {
    video::settings = {};
    video::forget_engines();
  }
};

}  // namespace widelane::test
