#pragma once

#include "link/tuning.hpp"
#include "samples.hpp"

namespace widelane::test {

/// A megabyte then goes round every ring several times.
class SmallSegments : public OnGpu {
 protected:
  SmallSegments() {
    link_tuning = {.least_segment = 16 << 10,
                   .least_warp_segment = 32 << 10,
                   .depth = 512 << 10,
                   .copy_gap = 2 << 10,
                   .direct_write = 32 << 10,
                   .direct_read = 32 << 10};
  }
  void TearDown() override { link_tuning = {}; }

  /// What a codec makes of the sample, with no link between its two halves.
  static Bytes through(const Codec& codec, const Sample& sample) {
    return decode_on(kGpu, encode_on(kGpu, sample, codec));
  }
};

}  // namespace widelane::test
