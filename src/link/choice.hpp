// What `auto` means for one transfer.
#pragma once

#include "format/layout.hpp"

namespace widelane {

/// A running estimate of lossless's ratio on such numbers, from what this process has coded.
double expected_ratio(const Layout& layout);
void observe_ratio(const Layout& layout, double ratio);

/// What decides between raw and lossless.
struct Prospect {
  double tensor_bytes;
  double ratio;
  double link_bytes_per_second;
  double codec_bytes_per_second;
  /// The time in which the link idles, while the first segment is encoded or the last decoded.
  double idle_seconds;

  [[nodiscard]] bool favours_lossless() const;
};

/// Raw or lossless if `codec` is auto, for a GPU's tensor on its way to `target`.
Codec choose_codec(Codec codec, const TensorView& tensor, Device target);

}  // namespace widelane
