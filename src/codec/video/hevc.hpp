// What an HEVC back end does: NVIDIA's engines, or FFmpeg's libraries.
#pragma once

#include <functional>
#include <string>

#include "codec/video/executor.hpp"

namespace widelane::video {

/// A back end that is missing, or cannot do what was asked. Another may.
class Unavailable : public Error {
 public:
  using Error::Error;
};

enum class Content : u8 {
  kTiles,  ///< One picture that is much like noise.
  kImage,  ///< One picture.
  kStack,  ///< Pictures that may be coded in any order.
  kLive,   ///< Pictures whose packets are wanted at once.
};

struct StreamSettings {
  PictureFormat format;
  int qp = 0;
  Content content = Content::kTiles;

  bool operator==(const StreamSettings&) const = default;
};

/// Its desk's device is current for every call. After one has thrown, it is only destroyed.
class Encoder {
 public:
  explicit Encoder(Device device) : executor(device) {}
  virtual ~Encoder() = default;

  [[nodiscard]] virtual HevcEncoder name() const = 0;
  /// Begins a stream, with up to `threads` of the CPU's. Returns where each of its pictures is to
  /// be painted, in the desk's order.
  virtual Planes start(const StreamSettings& settings, int threads) = 0;
  /// Codes what has been painted, and adds what is ready to `stream`. A `key` picture depends on no
  /// other, and carries the headers.
  virtual void submit(bool key, Bytes& stream) = 0;
  virtual void finish(Bytes& stream) = 0;

  const Executor executor;
};

/// Likewise. A stream that does not decode to pictures of its format is a FormatError.
class Decoder {
 public:
  /// The planes are on the desk's device, and last for the work that this queues there.
  using Show = std::function<void(const Planes&)>;

  explicit Decoder(Device device) : executor(device) {}
  virtual ~Decoder() = default;

  virtual void start(const PictureFormat& format, Content content) = 0;
  /// Takes a whole stream, or one live picture. Shows each picture in order.
  virtual void decode(std::span<const std::byte> stream, const Show& show) = 0;

  const Executor executor;
};

/// Throws unless a stream's pictures are as its frame says. `depth` is 0 unless they are 4:4:4.
inline void require_format(const PictureFormat& found, const PictureFormat& expected) {
  if (found == expected) return;
  const auto describe = [](const PictureFormat& format) {
    return std::to_string(format.width) + "x" + std::to_string(format.height) +
           (format.depth == 0 ? ", not 4:4:4" : " at " + std::to_string(format.depth) + " bits");
  };
  throw FormatError("the video stream is invalid: its picture size is " + describe(found) +
                    ", and should be " + describe(expected));
}

[[noreturn]] inline void refuse_stream() {
  throw FormatError("the video stream is invalid: it is not HEVC that decodes without error");
}

}  // namespace widelane::video
