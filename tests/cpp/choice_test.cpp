// The link's decisions, which need no GPU.
#include <numeric>

#include "link/estimates.hpp"
#include "link/measure.hpp"
#include "link/plan.hpp"
#include "samples.hpp"

namespace widelane::test {
namespace {

bool favours_lossless(double mebibytes, double ratio, double link) {
  return Prospect{mebibytes * (1 << 20), ratio, link, 400e9, 200e-6}.favours_lossless();
}

TEST(Choice, CodingMustPayForItsLatency) {
  EXPECT_FALSE(favours_lossless(4, 1.5, 50e9));
  EXPECT_TRUE(favours_lossless(4, 1.5, 3e9));
  EXPECT_TRUE(favours_lossless(64, 1.5, 50e9));
  EXPECT_FALSE(favours_lossless(64, 1.0, 50e9));
  EXPECT_FALSE(favours_lossless(1024, 1.5, 450e9));
}

TEST(Choice, TheEstimateFallsAtOnceAndRisesSlowly) {
  const Layout layout = Layout::of({{}, DType::kFloat64, {1 << 20}});
  observe_ratio(layout, layout.tensor_bytes);
  EXPECT_NEAR(expected_ratio(layout), 1, 1e-6);
  observe_ratio(layout, layout.tensor_bytes / 1000);
  EXPECT_GT(expected_ratio(layout), 1.5);
  EXPECT_LT(expected_ratio(layout), 2);
}

TEST(Choice, AStallCountsOnlyAgainstTheCodecThatMeetsIt) {
  constexpr double kBytes = 32 << 20;
  EXPECT_FALSE((Prospect{kBytes, 1.5, 50e9, 1e12, 1e-3, 0}.favours_lossless()));
  EXPECT_TRUE((Prospect{kBytes, 1.5, 50e9, 1e12, 0.5e-3, 0.5e-3}.favours_lossless()));
}

TEST(Choice, EachKindOfTransferInAShortCycleIsTimedButSeldom) {
  // No real transfer uses these devices, so their link has never stalled.
  const TransferKind kind{Device::cuda(90),  Device::cuda(91), false, TransferKind::Coding::kExact,
                          Number::kBFloat16, 32 << 20};
  for (const int kinds : {1, 2, 3, 4, 6, 8}) {
    std::vector<int> samples(kinds);
    for (int call = 0; call < 70 * kinds; ++call) samples[call % kinds] += int{wants_sample(kind)};
    EXPECT_EQ(samples, std::vector(kinds, 10)) << kinds;
  }
}

TEST_F(OnGpu, AutoAndTheDepthFollowWhatTransfersTake) {
  const TensorView tensor{nullptr, DType::kFloat32, {1 << 25}, kGpu};
  const TransferKind kind{
      kGpu, Device::cpu(), true, TransferKind::Coding::kExact, Number::kFloat32, 128 << 20};
  const auto choice = [&](bool is_queued) {
    return choose_codec(Codec::automatic(), tensor, Device::cpu(), is_queued).spec();
  };
  ASSERT_EQ(choice(true), "lossless");
  for (int i = 0; i < 16; ++i) observe_time(kind, 100 << 20, 2e-3, 0.1);
  EXPECT_EQ(choice(true), "raw");
  EXPECT_EQ(choice(false), "lossless");
  EXPECT_GE(depth_for(kGpu, Device::cpu(), true), 16 * depth_for(kGpu, Device::cpu(), false));
}

TEST(Choice, TheDepthFollowsWhatALinkHasLatelyCarried) {
  const Device unused = Device::cuda(63);
  observe_speed(unused, {}, 3e9);
  const u64 shallow = depth_for(unused, {}, true);
  for (int i = 0; i < 20; ++i) observe_speed(unused, {}, 50e9);
  EXPECT_NEAR(known_speed(unused, {}), 50e9, 1e9);
  EXPECT_GE(depth_for(unused, {}, true), 4 * shallow);
}

TEST(Plans, CoverEveryChunkOnceWithinTheDepth) {
  constexpr u64 kDepth = 128 << 20;
  for (const std::int64_t heads : {1, 64, 129, 200, 1000, 20001}) {
    for (unsigned flags = 0; flags < 8; ++flags) {
      const FrameInfo large{{}, DType::kBFloat16, {heads, 512, 128}},
          small{Codec::raw(), DType::kInt8, {5}};
      const Plan plan({large, small, small, large},
                      {kDepth, (flags & 1) != 0, (flags & 2) != 0, (flags & 4) != 0});
      std::vector<u64> slots(plan.slots);
      std::vector<u32> next(plan.layouts.size());
      for (std::size_t k = 0; k < plan.segments.size(); ++k) {
        u64 bytes = 0;
        for (const ChunkRun& run : plan.segments[k]) {
          EXPECT_EQ(run.first, std::exchange(next[run.frame], run.first + run.count));
          EXPECT_GT(run.count, 0);
          EXPECT_TRUE(plan.is_whole(run) || plan.segments[k].size() == 1);
          bytes += plan.job(run).room +
                   (plan.options.is_paged ? plan.window(run).last - plan.window(run).first : 0);
        }
        slots[k % slots.size()] = std::max(slots[k % slots.size()], bytes);
      }
      for (std::size_t i = 0; i < next.size(); ++i) EXPECT_EQ(next[i], plan.layouts[i].chunks);
      EXPECT_LE(std::reduce(slots.begin(), slots.end()), kDepth);
    }
  }
}

TEST(Plans, AreMadeOnceForEachKindOfTransfer) {
  const FrameInfo info{{}, DType::kBFloat16, {64, 512, 64}};
  const auto plan = Plan::of({info, info}, {64 << 20});
  EXPECT_EQ(plan->segments.size(), 1);
  EXPECT_NE(Plan::of({info, info}, {1 << 20}), plan);
  EXPECT_NE(Plan::of({info, {{}, DType::kFloat16, info.shape}}, {64 << 20}), plan);
  EXPECT_EQ(Plan::of({info, info}, {64 << 20}), plan);
}

Trial path(double seconds, const std::function<void(std::span<std::byte>)>& harm = {}) {
  return [=](std::span<const std::byte> sent, std::span<std::byte> arrived) {
    std::ranges::copy(sent, arrived.begin());
    if (harm) harm(arrived);
    return seconds;
  };
}

TEST(Measuring, APeerPathMustBeRightAndFaster) {
  using Peer = LinkInfo::Peer;
  const auto flip_late = [](std::span<std::byte> bytes) {
    if (bytes.size() > 1 << 20) bytes.back() ^= std::byte{1};
  };
  const Trial silent = [](auto, auto) { return 0.1; };
  EXPECT_EQ(compare_paths(path(2), {}).peer, Peer::kUnavailable);
  EXPECT_EQ(compare_paths(path(2), path(1)).peer, Peer::kUsed);
  EXPECT_EQ(compare_paths(path(2), path(3)).peer, Peer::kSlower);
  EXPECT_EQ(compare_paths(path(2), path(1, flip_late)).peer, Peer::kCorrupts);
  EXPECT_EQ(compare_paths(path(2), silent).peer, Peer::kCorrupts);
  EXPECT_EQ(compare_paths(path(2), path(1)).bytes_per_second,
            2 * compare_paths(path(2), silent).bytes_per_second);
  EXPECT_TRUE(refuses("damaged", [&] { compare_paths(path(2, flip_late), path(1)); }));
}

}  // namespace
}  // namespace widelane::test
