// The interface of an HEVC back end, which is either NVIDIA's engines or FFmpeg's libraries.
#pragma once

#include <functional>
#include <string>

#include "codec/video/executor.hpp"

namespace widelane::video {

/// Thrown when a back end is missing or cannot do what was asked. Another back end may succeed.
class Unavailable : public Error {
 public:
  using Error::Error;
};

enum class Content : u8 {
  kTiles,  ///< One picture that is much like noise.
  kImage,  ///< One picture.
  kStack,  ///< Pictures that may be coded in any order.
  kLive,   ///< Pictures whose packets are needed without delay.
};

struct StreamSettings {
  PictureFormat format;
  int qp = 0;
  Content content = Content::kTiles;

  bool operator==(const StreamSettings&) const = default;
};

/// An encoding session. Its executor's device must be current for every call. Once a call has
/// thrown, the session may only be destroyed.
class Encoder {
 public:
  explicit Encoder(Device device) : executor(device) {}
  virtual ~Encoder() = default;

  [[nodiscard]] virtual HevcEncoder name() const = 0;
  /// Begins an HEVC stream, using up to `threads` CPU threads. Returns the planes into which the
  /// caller draws each picture, through the executor.
  virtual Planes start(const StreamSettings& settings, int threads) = 0;
  /// Encodes the picture that has been drawn, and appends any finished output to `stream`. A `key`
  /// picture depends on no other, and carries the headers.
  virtual void submit(bool key, Bytes& stream) = 0;
  virtual void finish(Bytes& stream) = 0;

  const Executor executor;
};

/// A decoding session, under the same rules as Encoder. It throws FormatError for a stream that
/// does not decode to pictures of the expected format.
class Decoder {
 public:
  /// Receives each decoded picture. The planes are on the executor's device, and stay valid for the
  /// work that the callback queues on it.
  using Show = std::function<void(const Planes&)>;

  explicit Decoder(Device device) : executor(device) {}
  virtual ~Decoder() = default;

  virtual void start(const PictureFormat& format, Content content) = 0;
  /// Decodes a whole stream, or one live picture, and calls `show` for each picture in order.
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
