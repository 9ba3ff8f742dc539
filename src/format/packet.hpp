// A packet holds one picture of a live video stream. docs/video-format.md describes it.
#pragma once

#include <span>
#include <vector>

#include "format/clips.hpp"

namespace widelane {

struct Packet {
  Shape shape;
  /// An id that is constant from one key picture until the next, and differs between such runs.
  u64 run = 0;
  /// The number of pictures since the key picture.
  u64 number = 0;
  std::span<const std::byte> stream{};

  /// Parses a packet, and throws FormatError if it is not valid.
  static Packet read(std::span<const std::byte> bytes);
  [[nodiscard]] std::vector<std::byte> write() const;
};

/// Throws an Error unless the tensor is one picture that a packet can hold.
Clip live_clip(DType dtype, const Shape& shape);

}  // namespace widelane
