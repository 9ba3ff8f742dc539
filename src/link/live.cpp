// VideoEncoder and VideoDecoder. A call that fails drops its session, so the next starts afresh.
#include <random>

#include "codec/video/engines.hpp"
#include "format/header.hpp"
#include "format/packet.hpp"
#include "link/operand.hpp"
#include "link/pipeline.hpp"
#include "widelane/video.hpp"

namespace widelane {
namespace {

using video::Content;
using video::Planes;

video::ImageWork work_on(const Clip& clip, const Operand& dense, const Planes& planes) {
  return {
      clip.region, {dense.data, DType::kUInt8}, video::Ranges::of_bytes(DType::kUInt8), 0, planes};
}

/// Whether a packet is the one after the last.
bool follows(const Packet& packet, const Packet& last) {
  return packet.run == last.run && packet.number == last.number + 1 && packet.shape == last.shape;
}

}  // namespace

struct VideoEncoder::State {
  int qp;
  u64 key_interval;
  std::unique_ptr<video::Encoder> session{};
  Planes canvas{};
  Packet last{};

  video::Bytes code(video::Encoder& encoder, bool is_new, const Clip& clip, const Operand& dense,
                    bool key) {
    if (is_new) canvas = encoder.start({clip.format, qp, Content::kLive}, cpu_threads());
    encoder.executor.run(video::PaintImage{work_on(clip, dense, canvas)}, clip.format.pixels());
    video::Bytes stream;
    encoder.submit(key, stream);
    if (stream.empty()) throw video::Unavailable("the video encoder held a live picture back");
    return stream;
  }
};

VideoEncoder::VideoEncoder(int qp, std::int64_t key_interval)
    : state_(new State{qp, static_cast<u64>(key_interval)}) {
  settle_codec(Codec::parse("video:" + std::to_string(qp)), DType::kUInt8, {});
  if (key_interval < 0) throw Error("the key interval is negative");
}
VideoEncoder::VideoEncoder(VideoEncoder&&) noexcept = default;
VideoEncoder& VideoEncoder::operator=(VideoEncoder&&) noexcept = default;
VideoEncoder::~VideoEncoder() = default;

std::vector<std::byte> VideoEncoder::encode(const TensorView& picture, bool key, Stream stream) {
  validate_source(picture);
  const Clip clip = live_clip(picture.dtype, picture.shape);
  const Device device = picture.device;
  require_live(device, stream);
  const gpu::Scope scope(device);
  const Operand dense = Operand::reading(picture, stream);
  synchronize({device, stream});

  State& state = *state_;
  std::unique_ptr<video::Encoder> session = std::move(state.session);
  if (session && session->executor.device() != device) session.reset();
  const bool is_new = !session || picture.shape != state.last.shape;
  key = key || is_new || state.last.number + 1 == state.key_interval;
  if (!session) session = video::encoders_of(device).own_session(device);
  video::Bytes coded;
  try {
    coded = state.code(*session, is_new, clip, dense, key);
  } catch (const video::Unavailable& error) {
    if (session->name() != HevcEncoder::kNvenc) throw;
    session = video::Engines<video::Encoder>::fall_back(device, error.what());
    key = true;
    coded = state.code(*session, true, clip, dense, key);
  }
  state.session = std::move(session);
  ++state.last.number;
  if (key) {
    std::random_device random;
    state.last = {picture.shape, u64{random()} << 32 | random()};
  }
  return Packet{picture.shape, state.last.run, state.last.number, coded}.write();
}

struct VideoDecoder::State {
  std::unique_ptr<video::Decoder> session;
  Packet last;

  static void restore(video::Decoder& decoder, const Packet& packet, const Operand& dense) {
    const Clip clip = live_clip(DType::kUInt8, packet.shape);
    if (packet.number == 0) decoder.start(clip.format, Content::kLive);
    u32 shown = 0;
    decoder.decode(packet.stream, [&](const Planes& planes) {
      if (++shown > 1) video::refuse_stream();
      decoder.executor.run(video::ReadImage{work_on(clip, dense, planes)},
                           clip.region.width * clip.region.height);
    });
    if (shown == 0) video::refuse_stream();
  }
};

VideoDecoder::VideoDecoder() : state_(std::make_unique<State>()) {}
VideoDecoder::VideoDecoder(VideoDecoder&&) noexcept = default;
VideoDecoder& VideoDecoder::operator=(VideoDecoder&&) noexcept = default;
VideoDecoder::~VideoDecoder() = default;

Shape VideoDecoder::shape_of(std::span<const std::byte> packet) {
  return Packet::read(packet).shape;
}

bool VideoDecoder::decode(std::span<const std::byte> packet, const TensorView& picture,
                          Stream stream) {
  validate_target(picture);
  const Packet given = Packet::read(packet);
  if (picture.dtype != DType::kUInt8 || picture.shape != given.shape) {
    throw Error("the packet holds " + describe(DType::kUInt8, given.shape) +
                ", and the output is " + describe(picture.dtype, picture.shape));
  }
  const Device device = picture.device;
  require_live(device, stream);
  State& state = *state_;
  const bool has_session = state.session && state.session->executor.device() == device;
  if (given.number > 0 && !(has_session && follows(given, state.last))) return false;

  const gpu::Scope scope(device);
  const Operand dense = Operand::writing(picture, stream);
  synchronize({device, stream});
  std::unique_ptr<video::Decoder> session = std::move(state.session);
  if (!has_session) session = video::decoders_of(device).own_session(device);
  try {
    State::restore(*session, given, dense);
  } catch (const video::Unavailable& error) {
    if (given.number > 0) return false;
    session = video::Engines<video::Decoder>::fall_back(device, error.what());
    State::restore(*session, given, dense);
  }
  state.session = std::move(session);
  state.last = {given.shape, given.run, given.number};
  if (dense.write_back) dense.write_back(stream, nullptr);
  synchronize({device, stream});
  return true;
}

}  // namespace widelane
