// The interface of libwidelane_ffmpeg.so. Only that module links FFmpeg, and through it x265, which
// is under the GPL. Nothing here throws.
#pragma once

#include <cstddef>
#include <cstdint>

namespace widelane::ffmpeg {

struct Coder;

struct Picture {
  std::uint8_t* planes[3];
  int pitch;
  int width;
  int height;
  int depth;  ///< The bit depth, or 0 if the picture is not 4:4:4.
};

struct Packet {
  const std::uint8_t* data;
  std::size_t size;
};

enum class Result : std::uint8_t { kFailed, kNoMemory, kNothingYet, kReady };

struct Calls {
  bool (*has_encoder)();
  /// Both return null on failure. `options` are x265's, as NAME=VALUE:NAME=VALUE.
  Coder* (*open_encoder)(const Picture& like, const char* preset, const char* options);
  Coder* (*open_decoder)(const Picture& like, bool is_live);
  void (*close)(Coder* coder);

  /// A null picture ends the stream.
  bool (*send_picture)(Coder* encoder, const Picture* picture, bool key);
  /// The packets and pictures that these return stay valid until the next call.
  Result (*receive_packet)(Coder* encoder, Packet& packet);
  /// Consumes bytes from the front of `input`, which is a whole stream or one live picture. Returns
  /// kNothingYet once that is used up. After a failure, `picture` has the size from the stream's
  /// header, if one was read.
  Result (*receive_picture)(Coder* decoder, Packet& input, Picture& picture);
};

/// The name of the module's function that returns a pointer to these calls. The number in it must
/// change whenever this header's declarations do.
inline constexpr const char* kEntry = "widelane_ffmpeg_1";

}  // namespace widelane::ffmpeg
