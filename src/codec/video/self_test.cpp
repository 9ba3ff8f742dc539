#include "codec/video/self_test.hpp"

#include <algorithm>

#include "codec/video/engines.hpp"

namespace widelane::video {
namespace {

constexpr int kQp = 10;
constexpr u32 kPictures = 2;
/// The largest mean error that passes, in 8-bit levels. This QP normally gives about 1.
constexpr double kMostMeanError = 3;

// Ramps that differ by channel and picture, so that no shift or swap goes unseen.
std::vector<u8> test_images(const Region& region) {
  std::vector<u8> images(kPictures * region.image_stride);
  for (u32 i = 0; i < images.size(); ++i) {
    const u32 plane = i / region.channel_stride;
    const u32 y = i / region.width % region.height;
    images[i] = 32 + (i % region.width * (plane + 5) + y * (13 - plane)) % 192;
  }
  return images;
}

double mean_error(Encoder& encoder, const PictureFormat& format) {
  const u32 pixels = format.pixels();
  const Region region{0, 3 * u64{pixels}, format.width, pixels, 1, format.width, format.height, 3};
  const float step = format.depth == 8 ? 1 : 0.25F;
  const Ranges ranges{{}, {step, step, step}, {}};
  const std::vector<u8> images = test_images(region);

  const Scratch source = encoder.executor.upload(std::as_bytes(std::span(images)));
  const Planes canvas = encoder.start({format, kQp, Content::kStack}, 1);
  Bytes stream;
  for (u32 i = 0; i < kPictures; ++i) {
    encoder.executor.run(PaintImage{{region, {source.get(), DType::kUInt8}, ranges, i, canvas}},
                         pixels);
    encoder.submit(i == 0, stream);
  }
  encoder.finish(stream);

  std::vector<u8> restored(images.size());
  const Device device = encoder.executor.device();
  decoders_of(device).with_session(device, [&](Decoder& decoder) {
    const Scratch target = decoder.executor.allocate(restored.size());
    decoder.executor.clear(target.get(), restored.size());
    decoder.start(format, Content::kStack);
    u32 i = 0;
    decoder.decode(stream, [&](const Planes& planes) {
      if (i == kPictures) refuse_stream();
      decoder.executor.run(ReadImage{{region, {target.get(), DType::kUInt8}, ranges, i++, planes}},
                           pixels);
    });
    decoder.executor.copy(restored.data(), target.get(), restored.size());
    decoder.executor.wait();
  });
  double sum = 0;
  for (std::size_t i = 0; i < images.size(); ++i) sum += std::abs(images[i] - restored[i]);
  return sum / static_cast<double>(images.size());
}

}  // namespace

void test_encoder(Encoder& encoder) {
  const std::string failed = "NVENC failed its test, and is not used: ";
  try {
    for (const PictureFormat format :
         {PictureFormat{202, 150, 8}, {256, 192, 10}, {192, 160, 10}}) {
      if (mean_error(encoder, format) <= kMostMeanError) continue;
      throw Unavailable(failed + "a picture of " + std::to_string(format.depth) +
                        " bits came back wrong");
    }
  } catch (const FormatError& error) {
    throw Unavailable(failed + error.what());
  }
}

}  // namespace widelane::video
