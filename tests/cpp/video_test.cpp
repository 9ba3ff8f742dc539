// `video` on tensors. On a GPU, NVDEC decodes what x265 made, and must agree with FFmpeg.
#include <cstring>
#include <future>

#include "video_samples.hpp"

namespace widelane::test {
namespace {

/// A frame of one chunk, with another in its place.
Bytes with_chunk(const Bytes& frame, std::span<const std::byte> chunk) {
  const Layout layout = Layout::of(Frame::view(frame).info());
  Bytes changed(layout.index_end() + chunk.size());
  std::copy_n(frame.begin(), layout.header.bytes, changed.begin());
  std::ranges::copy(chunk, &changed[layout.index_end()]);
  store(&changed[layout.header.bytes],
        IndexEntry{changed.size(), checksum(chunk, layout.header.checksum, 0)});
  return changed;
}

Bytes chunk_of(const Bytes& frame) {
  const auto chunk = Layout::of(Frame::view(frame).info()).chunk_in(frame.data(), 0);
  return {chunk.begin(), chunk.end()};
}

class Video : public OnEachDevice {
 protected:
  static Bytes round_trip(const Sample& sample, const Codec& codec) {
    const Bytes frame = encode_on(device(), sample, codec);
    EXPECT_LE(frame.size(), max_frame_bytes(codec, sample.dtype, sample.shape));
    Bytes restored = decode_on(device(), frame);
    EXPECT_TRUE(restored == decode_on(Device::cpu(), frame));
    return restored;
  }
};
WL_RUN_ON_EACH_DEVICE(Video);

TEST_P(Video, DecodesWithTheEnginesWhereThereAreAny) {
  const VideoBackEnd decoder = video_decoder_of(device());
  EXPECT_EQ(decoder.name, device().is_cuda() ? "NVDEC" : "FFmpeg") << decoder.obstacle;
  EXPECT_EQ(decoder.engines > 0, device().is_cuda());
}

TEST_P(Video, TakesEveryShapeAndDType) {
  const std::vector<Shape> shapes{{},
                                  {0, 5},
                                  {7},
                                  {5000},
                                  {3, 70, 80},
                                  {2, 515, 3},
                                  {1, 4097},
                                  {33, 35, 3},
                                  {2, 3, 40, 33},
                                  {3, 32, 150, 4},
                                  {2, 50, 61, 2},
                                  {66, 32, 32, 1},
                                  {33, 4100, 1},
                                  {4100, 33}};
  for (const DType dtype : {DType::kUInt8, DType::kInt8, DType::kUInt16, DType::kInt16,
                            DType::kFloat16, DType::kBFloat16, DType::kFloat32}) {
    for (std::size_t i = static_cast<u8>(dtype) % 2; i < shapes.size(); i += 2) {
      const Sample sample = waves(dtype, shapes[i]);
      EXPECT_LT(loss_of(sample, round_trip(sample, video_at(8))), 0.025)
          << describe(dtype, shapes[i]);
    }
  }
}

TEST_P(Video, ManyClipsShareTheSessionsFromSeveralThreads) {
  const Sample sample = make_sample(DType::kBFloat16, {65, 400, 128});
  ASSERT_GT(clips_of({video_at(16), sample.dtype, sample.shape}).count(), 2);
  const Bytes frame = encode_on(device(), sample, video_at(16));
  std::vector<std::future<Bytes>> restored(4);
  for (auto& one : restored) one = std::async(std::launch::async, decode_on, device(), frame);
  const Bytes expected = decode_on(Device::cpu(), frame);
  EXPECT_LT(loss_of(sample, expected), 0.1);
  for (auto& one : restored) EXPECT_TRUE(one.get() == expected);
}

TEST_P(Video, SixMoreOfQpDoubleTheErrorAndSaveABit) {
  const Sample sample = make_sample(DType::kFloat32, {4, 512, 64});
  const Bytes fine = encode_on(device(), sample, video_at(8));
  const Bytes coarse = encode_on(device(), sample, video_at(14));
  EXPECT_NEAR(
      loss_of(sample, decode_on(device(), coarse)) / loss_of(sample, decode_on(device(), fine)), 2,
      0.2);
  EXPECT_NEAR(8.0 * (fine.size() - coarse.size()) / (4 * 512 * 64), 1, 0.25);
}

TEST_P(Video, NoiseAtTheFinestQpFitsItsChunk) {
  const Sample sample = make_sample(DType::kUInt16, {700, 900, 3}, Pattern::kRandomBytes);
  EXPECT_LT(loss_of(sample, round_trip(sample, video_at(0))), 0.01);
}

TEST_P(Video, SinksOutliersAndWhatIsNotFiniteStayExact) {
  const Shape shape{2, 300, 64};
  std::vector<float> values = channel_values(shape);
  const double plain =
      loss_of(from_floats(DType::kFloat32, shape, values),
              round_trip(from_floats(DType::kFloat32, shape, values), video_at(16)));
  values[100 * 64 + 5] = 3e38F;
  values[200 * 64 + 6] = NAN;
  values[599 * 64 + 63] = -INFINITY;
  Sample sample = from_floats(DType::kFloat32, shape, values);
  Bytes restored = round_trip(sample, video_at(16));
  for (const u32 row : {0, 3, 100, 200, 300, 303, 599}) {
    EXPECT_EQ(std::memcmp(&restored[row * 256], &sample.bytes[row * 256], 256), 0) << row;
    for (Bytes* bytes : {&restored, &sample.bytes})
      std::fill_n(&(*bytes)[row * 256], 256, std::byte{});
  }
  EXPECT_LT(loss_of(sample, restored), 1.1 * plain);
}

TEST_P(Video, ScaleDoesNotMatter) {
  for (const Shape& shape : {Shape{200, 64}, {40, 40, 3}}) {
    for (const float scale : {1e-36F, 5e36F}) {
      std::vector<float> values = to_floats(DType::kFloat32, waves(DType::kFloat32, shape).bytes);
      for (float& value : values) value = (value - 64) * scale / 2;
      const Sample sample = from_floats(DType::kFloat32, shape, values);
      EXPECT_LT(loss_of(sample, round_trip(sample, video_at(4))), 0.03) << scale;
    }
    const Sample constant =
        from_floats(DType::kFloat32, shape, std::vector(size_of(DType::kUInt8, shape), -1.7F));
    EXPECT_TRUE(round_trip(constant, video_at(51)) == constant.bytes);
  }
}

TEST_P(Video, AnImageKeepsWhatIsNotFinite) {
  Sample sample = waves(DType::kFloat16, {2, 40, 70, 3});
  store(&sample.bytes[2 * 9001], u16{0x7E01});
  const Bytes restored = round_trip(sample, video_at(8));
  EXPECT_EQ(load<u16>(&restored[2 * 9001]), 0x7E01);
  EXPECT_LT(loss_of(sample, restored), 0.02);
}

TEST_P(Video, AStackIsPredictedFromPictureToPicture) {
  const Sample one = make_sample(DType::kUInt8, {1, 150, 160, 3}, Pattern::kRandomBytes);
  Sample stack{one.dtype, {8, 150, 160, 3}, {}};
  for (int i = 0; i < 8; ++i)
    stack.bytes.insert(stack.bytes.end(), one.bytes.begin(), one.bytes.end());
  EXPECT_LT(encode_on(device(), stack, video_at(22)).size(),
            2 * encode_on(device(), one, video_at(22)).size());
  EXPECT_LT(loss_of(stack, round_trip(stack, video_at(22))), 0.06);
}

TEST_P(Video, ADamagedChunkIsNanAndTheOthersAreRestored) {
  const Sample sample = make_sample(DType::kFloat32, {49, 512, 64});
  Bytes frame = encode_on(device(), sample, video_at(40));
  const Bytes whole = decode_on(device(), frame);
  frame[1000] ^= std::byte{1};
  const Buffer out(device(), sample.bytes.size());
  EXPECT_TRUE(refuses<FormatError>("checksum",
                                   [&] { decode(Frame::view(frame), out.like(sample.view())); }));
  const Bytes left = out.read();
  const std::size_t first_clip = 25 * 512 * 64;
  const std::vector<float> values = to_floats(sample.dtype, left);
  EXPECT_TRUE(std::all_of(values.begin(), values.begin() + first_clip,
                          [](float v) { return std::isnan(v); }));
  EXPECT_TRUE(
      std::equal(left.begin() + 4 * first_clip, left.end(), whole.begin() + 4 * first_clip));
}

TEST_P(Video, AStreamThatDisagreesWithItsFrameIsRefused) {
  const auto frame_of = [](DType dtype, const Shape& shape) {
    return encode_on(Device::cpu(), waves(dtype, shape), video_at(20));
  };
  const Bytes frame = frame_of(DType::kUInt8, {2, 150, 160, 3});
  const auto refused = [&](const char* words, const Bytes& chunk) {
    return refuses<FormatError>(words, [&] { decode_on(device(), with_chunk(frame, chunk)); });
  };
  EXPECT_TRUE(refused("160x152 at 8 bits", chunk_of(frame_of(DType::kUInt8, {2, 152, 160, 3}))));
  EXPECT_TRUE(refused("160x150 at 10 bits", chunk_of(frame_of(DType::kUInt16, {2, 150, 160, 3}))));
  EXPECT_TRUE(refused("900x900", chunk_of(frame_of(DType::kUInt8, {2, 900, 900, 3}))));
  EXPECT_TRUE(refused("stream is invalid", chunk_of(frame_of(DType::kUInt8, {1, 150, 160, 3}))));
  EXPECT_TRUE(refused("stream is invalid", chunk_of(frame_of(DType::kUInt8, {3, 150, 160, 3}))));
  Bytes noise = chunk_of(frame);
  std::fill(noise.begin() + 48, noise.end(), std::byte{0x55});
  EXPECT_TRUE(refused("stream is invalid", noise));
  EXPECT_EQ(decode_on(device(), frame), decode_on(Device::cpu(), frame));
}

TEST_P(Video, ChangedBytesUnderAGoodChecksumGiveATensorOrAFormatError) {
  const Bytes frame =
      encode_on(Device::cpu(), make_sample(DType::kFloat16, {70, 64}), video_at(30));
  std::mt19937 random(1);
  int refusals = 0;
  // NVDEC takes a new decoder after each stream that it refuses, which is too slow for many.
  for (int i = 0; i < (device().is_cuda() ? 32 : 200); ++i) {
    Bytes chunk = chunk_of(frame);
    // The head, the list of exact rows, and the stream.
    const std::size_t at = i < 16 ? i : i < 32 ? 256 + i : 800 + random() % (chunk.size() - 800);
    chunk[at] ^= static_cast<std::byte>(1 + random() % 255);
    try {
      decode_on(device(), with_chunk(frame, chunk));
    } catch (const FormatError&) {
      ++refusals;
    }
  }
  EXPECT_GE(refusals, 18);
  EXPECT_EQ(decode_on(device(), frame), decode_on(Device::cpu(), frame));
}

TEST_P(Video, WithoutTheDriversLibrariesItRunsInSoftware) {
  video::settings.nvenc_library = video::settings.nvdec_library = "libwidelane_no_such_library.so";
  video::forget_engines();
  const Sample sample = waves(DType::kBFloat16, {100, 64});
  EXPECT_LT(loss_of(sample, round_trip(sample, video_at(8))), 0.02);
  for (const VideoBackEnd& back_end : {video_encoder_of(device()), video_decoder_of(device())}) {
    EXPECT_EQ(back_end.engines, 0);
    EXPECT_EQ(back_end.obstacle.find("NVIDIA_DRIVER_CAPABILITIES") != std::string::npos,
              device().is_cuda());
  }
}

TEST_P(Video, MovesAndLeavesFramesOnTheDevice) {
  const Sample sample = waves(DType::kFloat16, {2, 100, 64});
  const Buffer source(device(), sample.bytes);
  const Buffer moved(device(), sample.bytes.size());
  const Buffer decoded(device(), sample.bytes.size());
  move(source.like(sample.view()), moved.like(sample.view()),
       {.codec = video_at(8), .non_blocking = true});
  const Frame frame = encode(source.like(sample.view()), video_at(8), device());
  EXPECT_EQ(frame.device(), device());
  decode(frame, decoded.like(sample.view()));
  EXPECT_TRUE(moved.read() != sample.bytes);
  for (const Buffer& out : {moved, decoded}) EXPECT_LT(loss_of(sample, out.read()), 0.02);
}

TEST(VideoFrames, PicturesOfTilesAreDense) {
  for (const Shape& shape :
       {Shape{8, 4096, 128}, {32, 700, 80}, {5001, 577}, {3, 768, 64}, {1234567}}) {
    const Clips clips = clips_of({video_at(0), DType::kFloat16, shape});
    EXPECT_GT(size_of(DType::kUInt8, shape), 0.85 * 3 * clips[0].format.pixels() * clips.count());
  }
}

TEST(VideoFrames, AHeaderCannotClaimMoreThanItsChunksCouldHold) {
  const Layout layout = Layout::of({video_at(0), DType::kFloat32, {2, 4096, 4096, 3}});
  Bytes frame(layout.index_end() + 1024);
  std::memcpy(frame.data(), layout.header.quads, layout.header.bytes);
  store(&frame[layout.header.bytes], IndexEntry{frame.size(), 0});
  EXPECT_TRUE(refuses<FormatError>("too short", [&] { Frame::view(frame); }));
}

TEST(VideoFrames, BadRequestsAreRefusedByName) {
  for (const char* spec : {"video", "video:52", "video:-1", "video:2.5", "video:x"}) {
    EXPECT_TRUE(refuses("0 to 51", [&] { Codec::parse(spec); })) << spec;
  }
  EXPECT_EQ(Codec::parse(" Video: 22").spec(), "video:22");
  EXPECT_TRUE(refuses("0 to 51", [] { max_frame_bytes(video_at(52), DType::kUInt8, {1}); }));
  EXPECT_TRUE(refuses("not int32", [] { max_frame_bytes(video_at(1), DType::kInt32, {1}); }));
  EXPECT_TRUE(refuses("driven from the host", [] { workspace_bytes({}, video_at(1)); }));
}

}  // namespace
}  // namespace widelane::test
