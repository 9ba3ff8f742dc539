// The link's decisions, which need no GPU.
#include "link/choice.hpp"

#include "link/segments.hpp"
#include "link/survey.hpp"
#include "link/tuning.hpp"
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
  observe_ratio(layout, 1);
  EXPECT_EQ(expected_ratio(layout), 1);
  observe_ratio(layout, 1000);
  EXPECT_GT(expected_ratio(layout), 1.5);
  EXPECT_LT(expected_ratio(layout), 2);
}

TEST(Segments, CoverEveryChunkOnceWithinTheLimit) {
  constexpr u64 kMost = 32 << 20;
  for (const std::int64_t heads : {1, 64, 129, 200, 1000, 20001}) {
    for (const auto ends : {Segments::kStart, Segments::kEnd, Segments::kBoth}) {
      const Layout layout = Layout::of({{}, DType::kBFloat16, {heads, 512, 64}});
      const Segments segments(layout, ends, kMost);
      u32 next = 0;
      for (u32 k = 0; k < segments.size(); next += segments[k++].count) {
        EXPECT_EQ(segments[k].first, next);
        EXPECT_GT(segments[k].count, 0);
        EXPECT_LE(segments[k].count, segments.most_chunks());
      }
      EXPECT_EQ(next, layout.chunks);
      EXPECT_LE(layout.max_bytes(0, segments.most_chunks()), kMost);
    }
  }
}

TEST(Segments, ShrinkUntilTheyFitInMemory) {
  const auto with_room_for = [](u64 room) {
    u64 used = 0;
    fit_in_memory([&](u64 most) {
      if (most > room) throw OutOfMemory("out of memory");
      used = most;
    });
    return used;
  };
  EXPECT_EQ(with_room_for(1 << 30), link_tuning.most_segment);
  EXPECT_GT(with_room_for(2 << 20), 0);
  EXPECT_TRUE(refuses("out of memory", [&] { with_room_for(0); }));
}

Trial path(double seconds, const std::function<void(std::span<std::byte>)>& harm = {}) {
  return [=](std::span<const std::byte> sent, std::span<std::byte> arrived) {
    std::ranges::copy(sent, arrived.begin());
    if (harm) harm(arrived);
    return seconds;
  };
}

TEST(Survey, APeerPathMustBeRightAndFaster) {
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
