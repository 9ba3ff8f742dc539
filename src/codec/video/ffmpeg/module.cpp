#include "codec/video/ffmpeg/module.hpp"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>
#include <mutex>
#include <new>

extern "C" {
#include <libavcodec/avcodec.h>
#include <libavutil/opt.h>
}

namespace widelane::ffmpeg {

struct Coder {
  AVCodecContext* context = nullptr;
  AVCodecParserContext* parser = nullptr;
  AVFrame* frame = av_frame_alloc();
  AVPacket* packet = av_packet_alloc();
  /// A copy of part of the input, followed by the zero padding that FFmpeg's bit readers may read.
  AVPacket* piece = av_packet_alloc();
  std::int64_t pictures = 0;

  explicit Coder(const AVCodec* codec) : context(avcodec_alloc_context3(codec)) {
    // FFmpeg's global log level belongs to the host program, so only this context is silenced.
    if (context != nullptr) context->log_level_offset = AV_LOG_TRACE;
  }
  Coder(const Coder&) = delete;
  Coder& operator=(const Coder&) = delete;
  ~Coder() {
    av_parser_close(parser);
    avcodec_free_context(&context);
    av_frame_free(&frame);
    av_packet_free(&packet);
    av_packet_free(&piece);
  }
};

namespace {

const AVCodec* x265() { return avcodec_find_encoder_by_name("libx265"); }

std::unique_ptr<Coder> make_coder(const AVCodec* codec) {
  std::unique_ptr<Coder> coder(codec == nullptr ? nullptr : new (std::nothrow) Coder(codec));
  const bool whole = coder && coder->context != nullptr && coder->frame != nullptr &&
                     coder->packet != nullptr && coder->piece != nullptr;
  return whole ? std::move(coder) : nullptr;
}

Result result_of(int status) {
  if (status >= 0) return Result::kReady;
  if (status == AVERROR(EAGAIN) || status == AVERROR_EOF) return Result::kNothingYet;
  return status == AVERROR(ENOMEM) ? Result::kNoMemory : Result::kFailed;
}

Coder* open_encoder(const Picture& like, const char* preset, const char* options) {
  auto coder = make_coder(x265());
  if (!coder) return nullptr;
  AVCodecContext* context = coder->context;
  context->width = like.width;
  context->height = like.height;
  context->pix_fmt = like.depth == 8 ? AV_PIX_FMT_YUV444P : AV_PIX_FMT_YUV444P10;
  context->time_base = {1, 30};
  context->color_range = AVCOL_RANGE_JPEG;
  context->colorspace = AVCOL_SPC_SMPTE170M;
  av_opt_set(context->priv_data, "preset", preset, 0);
  av_opt_set(context->priv_data, "x265-params", options, 0);
  av_opt_set(context->priv_data, "forced-idr", "1", 0);
  // x265 fills its global tables when an encoder opens, so only one may open at a time.
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  return avcodec_open2(context, nullptr, nullptr) == 0 ? coder.release() : nullptr;
}

bool send_picture(Coder* encoder, const Picture* picture, bool key) {
  if (picture == nullptr) return avcodec_send_frame(encoder->context, nullptr) == 0;
  AVFrame& frame = *encoder->frame;
  frame.format = encoder->context->pix_fmt;
  frame.width = picture->width;
  frame.height = picture->height;
  frame.pts = encoder->pictures++;
  frame.pict_type = key ? AV_PICTURE_TYPE_I : AV_PICTURE_TYPE_NONE;
  std::ranges::copy(picture->planes, frame.data);
  std::fill_n(frame.linesize, 3, picture->pitch);
  return avcodec_send_frame(encoder->context, &frame) == 0;
}

Result receive_packet(Coder* encoder, Packet& packet) {
  const int status = avcodec_receive_packet(encoder->context, encoder->packet);
  packet = {encoder->packet->data, static_cast<std::size_t>(encoder->packet->size)};
  return result_of(status);
}

Coder* open_decoder(const Picture& like, bool is_live) {
  auto coder = make_coder(avcodec_find_decoder_by_name("hevc"));
  if (!coder) return nullptr;
  AVCodecContext* context = coder->context;
  // With slice threads, FFmpeg 5.1 sometimes decodes a different value at the corner of a block.
  context->thread_count = 1;
  context->err_recognition = AV_EF_EXPLODE;
  // A stream that claims far larger pictures fails before they are allocated.
  context->max_pixels = 4 * std::int64_t{like.width} * like.height;
  if (!is_live) coder->parser = av_parser_init(AV_CODEC_ID_HEVC);
  const bool ready = is_live || coder->parser != nullptr;
  return ready && avcodec_open2(context, nullptr, nullptr) == 0 ? coder.release() : nullptr;
}

int fill(AVPacket* packet, const std::uint8_t* data, std::size_t size) {
  av_packet_unref(packet);
  const int status = av_new_packet(packet, static_cast<int>(size));
  if (status == 0) std::memcpy(packet->data, data, size);
  return status;
}

/// Gives the decoder one picture's bytes, or the end of the stream.
int feed(Coder& decoder, Packet& input) {
  if (input.size > 0) {
    if (const int status = fill(decoder.piece, input.data, input.size); status < 0) return status;
    input.size = 0;
    if (decoder.parser == nullptr) return avcodec_send_packet(decoder.context, decoder.piece);
  }
  if (decoder.parser == nullptr) return AVERROR(EAGAIN);
  AVPacket& rest = *decoder.piece;
  for (;;) {
    const bool at_end = rest.size == 0;
    std::uint8_t* data = nullptr;
    int size = 0;
    const int used = av_parser_parse2(decoder.parser, decoder.context, &data, &size, rest.data,
                                      rest.size, AV_NOPTS_VALUE, AV_NOPTS_VALUE, 0);
    rest.data += used;
    rest.size -= used;
    if (size > 0) {
      const int status = fill(decoder.packet, data, size);
      return status < 0 ? status : avcodec_send_packet(decoder.context, decoder.packet);
    }
    if (at_end) return avcodec_send_packet(decoder.context, nullptr);
  }
}

Result receive_picture(Coder* decoder, Packet& input, Picture& picture) {
  const AVFrame& frame = *decoder->frame;
  int status = 0;
  errno = 0;
  while ((status = avcodec_receive_frame(decoder->context, decoder->frame)) == AVERROR(EAGAIN)) {
    if (status = feed(*decoder, input); status < 0) break;
  }
  picture = {{}, 0, decoder->context->width, decoder->context->height, 0};
  // FFmpeg gives this status to some bad streams too. Only a failed allocation sets errno.
  if (status == AVERROR(ENOMEM) && errno != ENOMEM) return Result::kFailed;
  if (status < 0) return result_of(status);
  if (frame.decode_error_flags != 0 || (frame.flags & AV_FRAME_FLAG_CORRUPT) != 0) {
    return Result::kFailed;
  }
  const bool is_narrow = frame.format == AV_PIX_FMT_YUV444P || frame.format == AV_PIX_FMT_YUVJ444P;
  const bool is_even =
      frame.linesize[0] == frame.linesize[1] && frame.linesize[0] == frame.linesize[2];
  const int depth = is_narrow ? 8 : frame.format == AV_PIX_FMT_YUV444P10 ? 10 : 0;
  picture = {{frame.data[0], frame.data[1], frame.data[2]},
             frame.linesize[0],
             frame.width,
             frame.height,
             is_even ? depth : 0};
  return Result::kReady;
}

constexpr Calls kCalls{.has_encoder = [] { return x265() != nullptr; },
                       .open_encoder = open_encoder,
                       .open_decoder = open_decoder,
                       .close = [](Coder* coder) { delete coder; },
                       .send_picture = send_picture,
                       .receive_packet = receive_packet,
                       .receive_picture = receive_picture};

}  // namespace
}  // namespace widelane::ffmpeg

extern "C" __attribute__((visibility("default"))) const widelane::ffmpeg::Calls*
widelane_ffmpeg_1() {
  return &widelane::ffmpeg::kCalls;
}
