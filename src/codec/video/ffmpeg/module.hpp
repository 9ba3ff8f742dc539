// The calls of libwidelane_ffmpeg.so. It alone links FFmpeg, and through that x265, which is under
// the GPL. Nothing here throws.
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
  int depth;  ///< 0 unless it is 4:4:4.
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

  /// Null ends the stream.
  bool (*send_picture)(Coder* encoder, const Picture* picture, bool key);
  /// What these give lasts until the next call.
  Result (*receive_packet)(Coder* encoder, Packet& packet);
  /// Takes what it needs from the front of `input`: a whole stream, or one live picture. Gives
  /// kNothingYet once that is used up. After a failure, the picture has any size that was read.
  Result (*receive_picture)(Coder* decoder, Packet& input, Picture& picture);
};

/// A function that returns a pointer to them. Its number changes whenever this header does.
inline constexpr const char* kEntry = "widelane_ffmpeg_1";

}  // namespace widelane::ffmpeg
