#include "codec/calibrated/by_video.hpp"

#include "codec/fixed/arithmetic.hpp"
#include "codec/video/frames.hpp"
#include "core/gpu.hpp"
#include "core/strided.hpp"

namespace widelane::calibrated {
namespace {

// The strongest components span hundreds of quantisation steps, which fit in 10-bit samples only if
// a step is just a few samples. So the pictures always use this low QP, and the caller's QP sets
// the step instead.
constexpr int kPictureQp = 7;
constexpr float kSamplesInAStep = 5.66F;

using Half = fixed::Float16;

FrameInfo info_of(const Section& section) {
  return {{.kind = Codec::Kind::kVideo, .qp = kPictureQp},
          DType::kFloat16,
          {section.tokens, section.rank}};
}

/// Copies the coefficients to dense float16 in `rows`, or back when decoding.
void convert(const Section& section, Direction direction, Device device, Stream stream) {
  auto* dense = static_cast<std::byte*>(section.rows);
  if (device.is_cuda()) {
    const TensorView view{section.coefficients<u16>(0),
                          DType::kFloat16,
                          info_of(section).shape,
                          device,
                          {section.width(), 1}};
    if (direction == Direction::kEncode) return gather(view, dense, stream);
    return scatter(dense, view, stream);
  }
  for (u32 token = 0; token < section.tokens; ++token) {
    float* row = section.coefficients<float>(token);
    for (u32 k = 0; k < section.rank; ++k, dense += sizeof(u16)) {
      if (direction == Direction::kEncode) {
        store(dense, fixed::saturate<Half>(row[k]));
      } else {
        row[k] = Half::widen(load<u16>(dense));
      }
    }
  }
}

Status restore(const Section& section, const KvFrame::State& frame, const video::Place& rows) {
  if (!frame.is_intact(section.first_chunk)) return Status::kBadChecksum;
  try {
    const Frame chunk = Frame::view(frame.chunk(section.first_chunk));
    const FrameInfo& info = chunk.info();
    if (info.codec.kind != Codec::Kind::kVideo || info.codec.channel_axis != -1 ||
        info.dtype != DType::kFloat16 || info.shape != info_of(section).shape) {
      return Status::kBadChunk;
    }
    video::decode_frame(chunk, rows);
    return Status::kOk;
  } catch (const FormatError&) {
    return Status::kBadChunk;
  }
}

}  // namespace

std::vector<std::byte> encode_by_video(const Section& section, Device device, Stream stream) {
  convert(section, Direction::kEncode, device, stream);
  std::vector<std::byte> chunk;
  const auto allocate = [&](std::size_t size) {
    chunk.resize(size);
    return chunk.data();
  };
  video::encode_frame(info_of(section), {static_cast<std::byte*>(section.rows), device, stream},
                      allocate, section.step / kSamplesInAStep);
  return chunk;
}

Status decode_by_video(const Section& section, const KvFrame::State& frame, Device device,
                       Stream stream) {
  const video::Place rows{static_cast<std::byte*>(section.rows), device, stream};
  const Status status = restore(section, frame, rows);
  if (status != Status::kOk) video::spoil(info_of(section), rows);
  convert(section, Direction::kDecode, device, stream);
  return status;
}

}  // namespace widelane::calibrated
