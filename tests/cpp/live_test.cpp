#include "format/packet.hpp"
#include "video_samples.hpp"

namespace widelane::test {
namespace {

const Shape kShape{151, 200, 3};

Sample picture_at(int number, const Shape& shape = kShape) {
  return waves(DType::kUInt8, shape, number / 5.0);
}

class Live : public OnEachDevice {
 protected:
  static Bytes send(VideoEncoder& encoder, const Sample& picture, bool key = false) {
    return encoder.encode(Buffer(device(), picture.bytes).like(picture.view()), key);
  }

  /// Empty if the decoder waits for a key picture.
  static Bytes receive(VideoDecoder& decoder, const Bytes& packet, Device on = device()) {
    const TensorView like{nullptr, DType::kUInt8, VideoDecoder::shape_of(packet)};
    const Buffer out(on, size_of(like.dtype, like.shape));
    return decoder.decode(packet, out.like(like)) ? out.read() : Bytes();
  }

  static std::vector<Bytes> packets(int count, int key_interval, int first = 0) {
    VideoEncoder encoder(16, key_interval);
    std::vector<Bytes> made(count);
    for (int i = 0; i < count; ++i) made[i] = send(encoder, picture_at(first + i));
    return made;
  }
};
WL_RUN_ON_EACH_DEVICE(Live);

TEST_P(Live, EachPacketGivesItsOwnPictureAtOnce) {
  VideoEncoder encoder(16, 0);
  VideoDecoder here;
  VideoDecoder on_cpu;
  for (const Shape& shape : {kShape, {3, 40, 50}, {300, 170}, {64, 64, 1}, {600, 1100, 3}}) {
    for (int i = 0; i < 4; ++i) {
      const Sample picture = picture_at(i, shape);
      const Bytes packet = send(encoder, picture);
      const Bytes restored = receive(here, packet);
      ASSERT_EQ(restored.size(), picture.bytes.size());
      EXPECT_LT(loss_of(picture, restored), 0.04);
      EXPECT_TRUE(restored == receive(on_cpu, packet, Device::cpu()));
    }
  }
}

TEST_P(Live, APictureThatStandsStillCostsLittle) {
  const Sample noise = make_sample(DType::kUInt8, kShape, Pattern::kRandomBytes);
  VideoEncoder encoder(22);
  const std::size_t first = send(encoder, noise).size();
  EXPECT_LT(send(encoder, noise).size(), first / 10);
  EXPECT_GT(send(encoder, noise, true).size(), first * 9 / 10);
}

TEST_P(Live, AfterALossItWaitsForTheNextKeyPicture) {
  const std::vector<Bytes> sent = packets(12, 4);
  VideoDecoder decoder;
  std::vector<int> shown;
  for (const int i : {2, 3, 4, 5, 5, 7, 9, 8, 9, 10}) {
    const Bytes restored = receive(decoder, sent[i]);
    if (restored.empty()) continue;
    EXPECT_LT(loss_of(picture_at(i), restored), 0.04);
    shown.push_back(i);
  }
  EXPECT_EQ(shown, (std::vector{4, 5, 8, 9, 10}));
}

TEST_P(Live, AnotherEncodersPacketIsNotTakenForTheNext) {
  VideoDecoder decoder;
  ASSERT_FALSE(receive(decoder, packets(1, 0)[0]).empty());
  EXPECT_TRUE(receive(decoder, packets(2, 0, 9)[1]).empty());
}

TEST_P(Live, EveryDamagedPacketIsRefusedAndTheStreamGoesOn) {
  const std::vector<Bytes> sent = packets(2, 0);
  VideoDecoder decoder;
  receive(decoder, sent[0]);
  for (std::size_t at = 0; at < sent[1].size(); ++at) {
    Bytes damaged = sent[1];
    damaged[at] ^= std::byte{4};
    EXPECT_THROW(receive(decoder, damaged), FormatError);
    EXPECT_THROW(receive(decoder, {sent[1].begin(), sent[1].begin() + at}), FormatError);
  }
  EXPECT_FALSE(receive(decoder, sent[1]).empty());
}

// FFmpeg answers a picture's timing that has no parameters before it with ENOMEM.
TEST_P(Live, ABadStreamIsNotTakenForALackOfMemory) {
  const u8 timing[] = {0, 0, 1, 0x4E, 1, 1, 1, 0x10, 0x80};
  const Bytes packet = Packet{kShape, 0, 0, std::as_bytes(std::span(timing))}.write();
  VideoDecoder decoder;
  EXPECT_THROW(receive(decoder, packet, Device::cpu()), FormatError);
}

TEST_P(Live, RefusesWhatIsNotOnePicture) {
  VideoEncoder encoder(22);
  for (const Shape& shape : {Shape{2, 40, 40}, {40, 40, 4}, {31, 40}, {40, 4097}, {1, 40, 40, 3}}) {
    EXPECT_TRUE(refuses("a live picture is", [&] { send(encoder, picture_at(0, shape)); }));
  }
  EXPECT_TRUE(refuses("got float32", [&] { send(encoder, waves(DType::kFloat32, kShape)); }));
  EXPECT_TRUE(refuses("0 to 51", [] { VideoEncoder(52); }));
  EXPECT_TRUE(refuses("negative", [] { VideoEncoder(22, -1); }));
  EXPECT_TRUE(refuses("the output is", [&] {
    VideoDecoder().decode(send(encoder, picture_at(0)), picture_at(0, {40, 40}).view());
  }));
}

}  // namespace
}  // namespace widelane::test
