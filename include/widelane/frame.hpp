// A frame is one coded tensor that describes itself. docs/format.md has its layout.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "widelane/codec.hpp"
#include "widelane/tensor.hpp"

namespace widelane {

/// The newest version of the frame format.
inline constexpr int kFrameVersion = 2;

struct FrameInfo {
  Codec codec;
  DType dtype = DType::kUInt8;
  Shape shape;
  /// The frame can be read by the rules of this version of the format.
  int version = kFrameVersion;

  bool operator==(const FrameInfo&) const = default;
};

/// The most bytes that a frame of such a tensor takes.
WIDELANE_API std::size_t max_frame_bytes(const Codec& codec, DType dtype, const Shape& shape);

/// Immutable bytes on the host or a GPU. Copies share them.
class WIDELANE_API Frame {
 public:
  /// Takes exactly one frame in host memory, without copying it. The bytes must outlive the Frame,
  /// which keeps `owner` for that purpose. Throws FormatError unless the header, the index and the
  /// length agree; the chunks are checked as they are decoded.
  static Frame view(std::span<const std::byte> bytes, std::shared_ptr<const void> owner = {});

  [[nodiscard]] const FrameInfo& info() const { return info_; }
  [[nodiscard]] Device device() const { return device_; }
  /// An address on device().
  [[nodiscard]] const std::byte* data() const { return bytes_.data(); }
  [[nodiscard]] std::size_t size() const { return bytes_.size(); }
  /// The compression ratio: the tensor's size divided by the frame's.
  [[nodiscard]] double ratio() const;
  /// Copies the frame into size() bytes of host memory.
  void copy_to(std::span<std::byte> host) const;
  /// This frame in a copy of its bytes that the caller has made, or queued, at `data` on a GPU.
  /// That is aligned to 16 bytes, and must outlive every use of the result.
  [[nodiscard]] Frame relocated(const std::byte* data, Device device) const {
    return {info_, device, {data, size()}, {}};
  }

 private:
  friend struct Inside;
  Frame(FrameInfo info, Device device, std::span<const std::byte> bytes,
        std::shared_ptr<const void> owner)
      : info_(std::move(info)), device_(device), bytes_(bytes), owner_(std::move(owner)) {}

  FrameInfo info_;
  Device device_;
  std::span<const std::byte> bytes_;
  std::shared_ptr<const void> owner_;
};

}  // namespace widelane
