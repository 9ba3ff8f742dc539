// One live picture. docs/video-format.md describes it.
#pragma once

#include <span>
#include <vector>

#include "format/clips.hpp"

namespace widelane {

struct Packet {
  Shape shape;
  /// The same from one key picture until the next, and different for any other.
  u64 run = 0;
  /// Pictures since the key picture.
  u64 number = 0;
  std::span<const std::byte> stream{};

  /// Throws FormatError.
  static Packet read(std::span<const std::byte> bytes);
  [[nodiscard]] std::vector<std::byte> write() const;
};

/// Throws an Error unless it is one picture that a packet can hold.
Clip live_clip(DType dtype, const Shape& shape);

}  // namespace widelane
