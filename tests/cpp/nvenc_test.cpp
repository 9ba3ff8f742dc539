// The NVENC code against the stand-in for the driver's library.
#include <future>

#include "nvenc_stand_in.hpp"
#include "video_samples.hpp"

namespace widelane::test {
namespace {

using Fault = StandIn::Fault;

class Nvenc : public OnEachDevice {
 protected:
  void SetUp() override {
    Everywhere::SetUp();
    video::settings.nvenc_library = folder_of_this_code() / "../lib/libnvenc_stand_in.so";
    video::settings.nvenc_on_host = true;
    video::forget_engines();
    const SharedLibrary library(video::settings.nvenc_library);
    StandIn* (*entry)() = nullptr;
    ASSERT_TRUE(library.find(kStandInEntry, entry)) << library.failure();
    driver_ = entry();
    *driver_ = {};
  }
  void TearDown() override {
    OnEachDevice::TearDown();
    if (driver_ == nullptr) return;
    EXPECT_EQ(driver_->open_sessions, 0);
    EXPECT_EQ(driver_->violations, std::vector<std::string>());
  }

  /// Returns what encoded it.
  static std::string round_trip(const Sample& sample, int qp = 8) {
    const Bytes frame = encode_on(device(), sample, video_at(qp));
    EXPECT_LT(loss_of(sample, decode_on(device(), frame)), 0.05);
    return encoders_named_in(Frame::view(frame));
  }

  static Sample many_clips() { return waves(DType::kBFloat16, {150, 512, 64}); }

  StandIn* driver_ = nullptr;
  const Sample small_ = waves(DType::kFloat16, {100, 64});
};
WL_RUN_ON_EACH_DEVICE(Nvenc);

TEST_P(Nvenc, CodesEachDepthAndSizeByTheRules) {
  EXPECT_EQ(video_encoder_of(device()).name, "NVENC");
  EXPECT_EQ(video_encoder_of(device()).engines, 3);
  for (const Sample& sample : {small_, waves(DType::kUInt8, {3, 151, 177, 3}), small_,
                               waves(DType::kInt16, {600, 1100}), small_}) {
    EXPECT_EQ(round_trip(sample), "NVENC");
  }
}

TEST_P(Nvenc, KeepsASessionForEachEngineThroughChangesOfSizeAndQp) {
  video_encoder_of(device());
  const int before = driver_->sessions_opened;
  auto other = std::async(std::launch::async, [] { return round_trip(many_clips()); });
  EXPECT_EQ(round_trip(many_clips(), 10), "NVENC");
  EXPECT_EQ(other.get(), "NVENC");
  EXPECT_EQ(round_trip(small_, 12), "NVENC");
  EXPECT_EQ(driver_->sessions_opened - before, 3);
  EXPECT_EQ(driver_->open_sessions, 3);
}

TEST_P(Nvenc, AtTheSystemsLimitItUsesTheSessionsThatItHolds) {
  driver_->session_limit = 1;
  EXPECT_EQ(round_trip(many_clips()), "NVENC");
  EXPECT_GT(driver_->sessions_refused, 0);
  EXPECT_EQ(round_trip(waves(DType::kUInt8, {150, 150})), "NVENC");

  const Sample picture = waves(DType::kUInt8, {150, 150});
  const int before = driver_->pictures;
  VideoEncoder live(22);
  live.encode(Buffer(device(), picture.bytes).like(picture.view()));
  EXPECT_EQ(driver_->pictures, before + 1);
  EXPECT_EQ(round_trip(small_), "x265");
}

TEST_P(Nvenc, WithNoSessionItUsesSoftwareUntilOneIsFree) {
  video::settings.pause_after_refusal = {};
  driver_->session_limit = 0;
  EXPECT_EQ(round_trip(small_), "x265");
  EXPECT_NE(video_encoder_of(device()).obstacle.find("limit"), std::string::npos);
  driver_->session_limit = 1;
  EXPECT_EQ(round_trip(small_), "NVENC");
  driver_->session_limit = 0;
  for (int i = 0; i < 2; ++i) EXPECT_EQ(round_trip(waves(DType::kUInt8, {150, 150})), "x265");
}

TEST_P(Nvenc, ADriverThatCannotBeTrustedIsRefusedAndTheReasonKept) {
  const std::pair<Fault, const char*> cases[] = {{Fault::kNoEncoder, "has no NVENC"},
                                                 {Fault::kOldDriver, "API 9.1"},
                                                 {Fault::kNo444, "4:4:4"},
                                                 {Fault::kSwapsPlanes, "8 bits came back wrong"},
                                                 {Fault::kTakesLowBits, "10 bits came back wrong"},
                                                 {Fault::kWantsMoreInput, "status 17"}};
  for (const auto& [fault, words] : cases) {
    driver_->fault = fault;
    video::forget_engines();
    EXPECT_EQ(round_trip(small_), "x265");
    const std::string obstacle = video_encoder_of(device()).obstacle;
    EXPECT_NE(obstacle.find(words), std::string::npos) << obstacle;
    EXPECT_EQ(driver_->open_sessions, 0);
  }
}

TEST_P(Nvenc, ASessionThatCannotChangeIsReplaced) {
  driver_->fault = Fault::kCannotReconfigure;
  driver_->session_limit = 1;
  for (const int qp : {8, 9}) EXPECT_EQ(round_trip(small_, qp), "NVENC");
}

TEST_P(Nvenc, APictureThatFailsIsCodedInSoftware) {
  const Sample picture = waves(DType::kUInt8, {150, 150});
  const Buffer source(device(), picture.bytes);
  VideoEncoder live(8);
  live.encode(source.like(picture.view()));
  driver_->fault = Fault::kRunsOutOfBuffer;
  EXPECT_EQ(round_trip(small_), "x265");
  const Buffer restored(Device::cpu(), picture.bytes.size());
  EXPECT_TRUE(VideoDecoder().decode(live.encode(source.like(picture.view())),
                                    restored.like(picture.view())));
  driver_->fault = Fault::kNone;
  EXPECT_EQ(round_trip(small_), "NVENC");
}

TEST_P(Nvenc, TenThousandCallsLeakNothing) {
  const Sample sample = waves(DType::kFloat16, {8, 64});
  const Buffer tensor(device(), sample.bytes);
  const Buffer out(device(), sample.bytes.size());
  const auto run = [&](int pairs) {
    for (int i = 0; i < pairs; ++i) {
      decode(encode(tensor.like(sample.view()), video_at(30), Device::cpu()),
             out.like(sample.view()));
    }
    return std::pair(resident_mebibytes(), driver_->sessions_opened);
  };
  const auto before = run(200);
  const auto after = run(5000);
  EXPECT_GT(driver_->pictures, 5200);
  EXPECT_LT(after.first - before.first, 4);
  EXPECT_EQ(after.second, before.second);
}

}  // namespace
}  // namespace widelane::test
