#pragma once

#include "core/portable.hpp"

namespace widelane {

/// How a caller will wait, which decides how its pipeline is shaped and who drives it.
enum class Mode : u8 {
  kBlocking,
  /// The caller's streams wait for the end.
  kNonBlocking,
  /// The source's stream waits until the source has been read.
  kQueued,
  /// No stream waits, since the caller leaves the source alone until the end.
  kBackground,
};

}  // namespace widelane
