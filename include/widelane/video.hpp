// The `video` codec's back ends, and live pictures. For whole tensors, `video` is a codec like any
// other: see link.hpp.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "widelane/tensor.hpp"

namespace widelane {

struct VideoBackEnd {
  /// "NVENC" or "x265" for encoding, "NVDEC" or "FFmpeg" for decoding, or empty if there is none.
  std::string name;
  /// 0 in software.
  int engines = 0;
  /// Why a GPU's engines are not used, and what is missing if nothing is.
  std::string obstacle{};
};

/// What codes tensors that are on a device. The first call for a GPU tests its encoder.
WIDELANE_API VideoBackEnd video_encoder_of(Device device);
WIDELANE_API VideoBackEnd video_decoder_of(Device device);

/// Codes a stream of pictures, each predicted from those before. One thread may use it at a time.
/// It holds one of the system's NVENC sessions, if it can get one, until it is destroyed.
class WIDELANE_API VideoEncoder {
 public:
  /// `qp` is 0 to 51. Every `key_interval`th picture is a key picture; with 0, only the first is.
  explicit VideoEncoder(int qp, std::int64_t key_interval = 60);
  VideoEncoder(VideoEncoder&&) noexcept;
  VideoEncoder& operator=(VideoEncoder&&) noexcept;
  ~VideoEncoder();

  /// Takes uint8 [H, W, 3], [3, H, W], [H, W, 1] or [H, W], with sides of 32 to 4,096, and returns
  /// its packet. It makes a key picture if asked, and after a change of shape or device.
  std::vector<std::byte> encode(const TensorView& picture, bool key = false, Stream stream = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Restores those packets, in the order in which they were made. One thread may use it at a time.
class WIDELANE_API VideoDecoder {
 public:
  VideoDecoder();
  VideoDecoder(VideoDecoder&&) noexcept;
  VideoDecoder& operator=(VideoDecoder&&) noexcept;
  ~VideoDecoder();

  /// That of a packet's picture. Throws FormatError if the packet is damaged.
  static Shape shape_of(std::span<const std::byte> packet);

  /// Returns false, and leaves `picture` alone, if the packet does not follow the last one that was
  /// restored. That holds from a loss until the next key picture. Throws FormatError if the packet
  /// is damaged, which then counts as lost.
  bool decode(std::span<const std::byte> packet, const TensorView& picture, Stream stream = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace widelane
