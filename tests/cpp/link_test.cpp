// Every route gives the bytes that the codec gives alone.
#include <thread>

#include "core/dtype.hpp"
#include "link/pinned_pool.hpp"
#include "small_segments.hpp"

namespace widelane::test {
namespace {

using GpuLink = SmallSegments;

void each_case(const std::function<void(const Sample&, const Codec&)>& test) {
  // The patterns take turns, so that what a queued move expects of lossless is wrong both ways.
  unsigned turn = 0;
  for (const Shape& shape :
       {Shape{0}, {777}, {3, 200, 64}, {41, 300, 64}, {5000, 250}, {1000003}}) {
    for (const Pattern pattern : {Pattern::kChannels, Pattern::kSparse, Pattern::kRandomBytes}) {
      const Sample sample = make_sample(DType::kBFloat16, shape, pattern, ++turn);
      for (const char* spec : {"raw", "lossless", "fixed:4", "bounded:0.05"}) {
        SCOPED_TRACE(spec + (" " + describe(sample.dtype, shape)) + " turn " +
                     std::to_string(turn));
        test(sample, Codec::parse(spec));
      }
    }
  }
}

TEST_F(GpuLink, ToTheHostAndBack) {
  each_case([](const Sample& sample, const Codec& codec) {
    const Buffer source(kGpu, sample.bytes);
    const Frame frame = encode(source.like(sample.view()), codec, Device::cpu());
    EXPECT_TRUE(pinned_pool_holds(frame.data()));
    EXPECT_TRUE(bytes_of(frame) == encode_on(kGpu, sample, codec));
    const Buffer out(kGpu, Bytes(sample.bytes.size()));
    decode(frame, out.like(sample.view()));
    EXPECT_TRUE(out.read() == decode_on(Device::cpu(), bytes_of(frame)));
  });
}

TEST_F(GpuLink, BetweenGpus) {
  for (const bool by_peer : {false, true}) {
    link_tuning.self_peer = by_peer;
    for (const bool non_blocking : {false, true}) {
      each_case([&](const Sample& sample, const Codec& codec) {
        const Buffer source(kGpu, sample.bytes);
        const Buffer target(Device::cuda(gpu_count() - 1), Bytes(sample.bytes.size()));
        move(source.like(sample.view()), target.like(sample.view()),
             {.codec = codec, .non_blocking = non_blocking});
        EXPECT_TRUE(target.read() == through(codec, sample)) << by_peer << non_blocking;
        synchronize();
      });
    }
  }
  EXPECT_EQ(pinned_memory().in_use, 0);
}

TEST_F(GpuLink, EveryPairOfPlacesWithStridedEnds) {
  const Sample sample = make_sample(DType::kFloat32, {300, 500});
  const auto transposed = [&](const Buffer& buffer) {
    TensorView view = buffer.like(sample.view());
    view.strides = {1, 300};
    return view;
  };
  for (const Device from : {Device::cpu(), kGpu}) {
    for (const Device to : {Device::cpu(), kGpu}) {
      for (const char* spec : {"auto", "raw", "lossless"}) {
        const Buffer source(from, sample.bytes);
        const Buffer target(to, Bytes(sample.bytes.size()));
        move(transposed(source), transposed(target), {.codec = Codec::parse(spec)});
        EXPECT_TRUE(target.read() == sample.bytes) << spec;
        const Frame frame = encode(transposed(source), Codec::parse(spec), to);
        EXPECT_EQ(frame.device(), to);
        source.write(Bytes(sample.bytes.size()));
        decode(frame, transposed(source));
        EXPECT_TRUE(source.read() == sample.bytes) << spec;
      }
    }
  }
}

TEST_F(GpuLink, DamageInAnySegmentIsReported) {
  const Sample sample = make_sample(DType::kBFloat16, {41, 300, 64});
  for (const char* spec : {"raw", "lossless", "fixed:4", "bounded:0.05"}) {
    Bytes frame = encode_on(kGpu, sample, Codec::parse(spec));
    for (const std::size_t at : {frame.size() / 20, frame.size() / 2, frame.size() - 1}) {
      frame[at] ^= std::byte{1};
      EXPECT_TRUE(refuses<FormatError>("checksum", [&] { decode_on(kGpu, frame); }));
      frame[at] ^= std::byte{1};
    }
    EXPECT_NO_THROW(decode_on(kGpu, frame));
  }
}

TEST_F(GpuLink, ThreadsShareTheLink) {
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (unsigned seed = 0; seed < 4; ++seed) {
    threads.emplace_back([seed] {
      const Sample sample = make_sample(DType::kBFloat16, {30, 300, 64}, Pattern::kChannels, seed);
      const Buffer source(kGpu, sample.bytes);
      for (int round = 0; round < 10; ++round) {
        const Buffer middle(kGpu, Bytes(sample.bytes.size()));
        const Buffer last(kGpu, Bytes(sample.bytes.size()));
        move(source.like(sample.view()), middle.like(sample.view()),
             {.codec = {}, .non_blocking = true});
        decode(encode(middle.like(sample.view()), {}, Device::cpu()), last.like(sample.view()));
        EXPECT_TRUE(last.read() == sample.bytes);
      }
      synchronize();
    });
  }
}

TEST_F(GpuLink, ThePoolKeepsUnderItsCap) {
  constexpr std::size_t kCap = 3 << 20;
  const std::size_t usual = pinned_memory().limit;
  set_pinned_limit(kCap);
  const Sample sample = make_sample(DType::kBFloat16, {32, 256, 64});
  const Buffer source(kGpu, sample.bytes);
  const TensorView tensor = source.like(sample.view());
  std::vector<Frame> frames;
  EXPECT_TRUE(refuses("WIDELANE_PINNED_LIMIT", [&] {
    while (frames.size() < 10) frames.push_back(encode(tensor, {}, Device::cpu()));
  }));
  EXPECT_EQ(frames.size(),
            4);  // A frame keeps only what it needs of the megabyte that it began with.
  EXPECT_LE(pinned_memory().reserved, kCap);
  for (const Frame& frame : frames) EXPECT_TRUE(decode_on(kGpu, bytes_of(frame)) == sample.bytes);
  frames.clear();
  EXPECT_EQ(pinned_memory().in_use, 0);
  EXPECT_NO_THROW(PinnedBlock{kCap});

  // Moves need only a ring, and wait for one another's.
  set_pinned_limit(256 << 10);
  const Buffer target(kGpu, Bytes(sample.bytes.size()));
  for (int round = 0; round < 8; ++round)
    move(tensor, target.like(tensor), {.codec = {}, .non_blocking = true});
  synchronize();
  EXPECT_TRUE(target.read() == sample.bytes);
  EXPECT_LE(pinned_memory().reserved, 256 << 10);
  set_pinned_limit(0);
  EXPECT_EQ(pinned_memory().reserved, 0);
  set_pinned_limit(usual);
}

TEST_F(OnGpu, AutoLeavesSmallTensorsRaw) {
  const Sample sample = make_sample(DType::kBFloat16, {512, 64});
  const Buffer source(kGpu, sample.bytes);
  EXPECT_EQ(
      encode(source.like(sample.view()), Codec::parse("auto"), Device::cpu()).info().codec.spec(),
      "raw");
}

TEST_F(OnGpu, LinksAreMeasuredOnce) {
  for (const auto& [from, to] :
       {std::pair(kGpu, Device::cpu()), {Device::cpu(), kGpu}, {kGpu, kGpu}}) {
    const LinkInfo info = link_info(from, to);
    EXPECT_GT(info.bytes_per_second, 0);
    EXPECT_EQ(info.bytes_per_second, link_info(from, to).bytes_per_second);
  }
}

TEST(Link, RefusesWhatCannotBeMoved) {
  const Sample sample = make_sample(DType::kInt32, {4, 5});
  const Sample other = make_sample(DType::kInt32, {5, 4});
  EXPECT_TRUE(refuses("cannot move int32 [4, 5] into int32 [5, 4]",
                      [&] { move(sample.view(), other.view()); }));
  EXPECT_TRUE(refuses("the output is int32 [5, 4]",
                      [&] { decode(encode(sample.view(), {}, {}), other.view()); }));
  EXPECT_TRUE(refuses("not int32", [&] { encode(sample.view(), Codec::parse("fixed:4"), {}); }));
  EXPECT_TRUE(refuses("cannot use cuda:99", [&] { encode(sample.view(), {}, Device::cuda(99)); }));
  EXPECT_TRUE(refuses("null pointer", [&] { encode({nullptr, DType::kInt8, {1}}, {}, {}); }));
  EXPECT_TRUE(refuses("needs a GPU", [&] { link_info({}, {}); }));
}

}  // namespace
}  // namespace widelane::test
