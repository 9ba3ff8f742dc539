// What every codec promises, wherever it runs.
#include <cmath>
#include <cstring>

#include "core/dtype.hpp"
#include "core/strided.hpp"
#include "samples.hpp"

namespace widelane::test {
namespace {

constexpr unsigned kDTypes = 22;
constexpr auto kPatterns = static_cast<unsigned>(Pattern::kCount);

class Conformance : public Everywhere {
 protected:
  static void expect_conforms(const Sample& sample, const Codec& codec) {
    SCOPED_TRACE(codec.spec() + " " + describe(sample.dtype, sample.shape) + " axis " +
                 std::to_string(codec.channel_axis));
    const Bytes frame = encode_on(device(), sample, codec);
    const std::size_t most = max_frame_bytes(codec, sample.dtype, sample.shape);
    EXPECT_TRUE(codec.knows_size() ? frame.size() == most : frame.size() <= most);
    const Bytes restored = decode_on(device(), frame);
    if (codec.is_lossy()) {
      EXPECT_TRUE(restored == on_baseline([&] { return decode_on(Device::cpu(), frame); }));
    } else {
      EXPECT_TRUE(restored == sample.bytes);
    }
    if (codec.kind == Codec::Kind::kBounded) {
      EXPECT_TRUE(is_within(codec.bound, sample, restored));
    }
    if (codec.kind != Codec::Kind::kFixed) {
      EXPECT_TRUE(frame == on_baseline([&] { return encode_on(Device::cpu(), sample, codec); }));
    }
  }

  static void expect_all_conform(const Sample& sample) {
    for (const char* spec :
         {"raw", "lossless", "fixed:3", "fixed:8", "bounded:0", "bounded:0.003", "bounded:2"}) {
      if (const Codec codec = Codec::parse(spec); codec.takes(sample.dtype))
        expect_conforms(sample, codec);
    }
  }
};

TEST_P(Conformance, EveryDtypeAndPattern) {
  for (unsigned dtype = 0; dtype < kDTypes; ++dtype) {
    for (unsigned pattern = 0; pattern < kPatterns; ++pattern) {
      SCOPED_TRACE(pattern);
      expect_all_conform(
          make_sample(static_cast<DType>(dtype), {2, 131, 127}, static_cast<Pattern>(pattern)));
    }
  }
}

TEST_P(Conformance, EveryRankAndOddSizes) {
  const std::vector<Shape> shapes{{},
                                  {0},
                                  {3, 0, 5},
                                  {1},
                                  {63},
                                  {65},
                                  {8193},
                                  {1, 1, 1},
                                  {700, 1},
                                  {1, 700},
                                  {513, 64},
                                  {4099, 3},
                                  {129, 80},
                                  {300, 1, 96},
                                  {2, 3, 130, 64},
                                  {2, 2, 2, 2, 2, 33},
                                  Shape(kMaxRank, 1)};
  for (const Shape& shape : shapes) {
    for (const DType dtype :
         {DType::kBFloat16, DType::kFloat32, DType::kInt64, DType::kUInt8, DType::kFloat8E4M3}) {
      expect_all_conform(make_sample(dtype, shape));
    }
  }
}

TEST_P(Conformance, TheTallTilesOfLargeTensors) {
  for (unsigned pattern = 0; pattern < kPatterns; ++pattern) {
    SCOPED_TRACE(pattern);
    const auto kind = static_cast<Pattern>(pattern);
    expect_conforms(make_sample(DType::kBFloat16, {17, 509, 127}, kind), {});
    expect_conforms(make_sample(DType::kFloat16, {2, 2100, 256}, kind), {});
    expect_conforms(make_sample(DType::kFloat8E5M2, {17, 509, 127}, kind), {});
  }
}

TEST_P(Conformance, SeededRandomTensors) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Shape shape(1 + random() % 4);
    std::int64_t room = 1 << 17;
    for (std::int64_t& size : shape) {
      size = 1 +
             static_cast<std::int64_t>(random() % std::min<std::int64_t>(room, 2 << random() % 11));
      room /= size;
    }
    std::ranges::shuffle(shape, random);
    Codec codec{Codec::Kind::kLossless, 0, static_cast<int>(random() % shape.size())};
    auto dtype = static_cast<DType>(random() % kDTypes);
    if (seed % 3 != 0)
      dtype = std::array{DType::kBFloat16, DType::kFloat16, DType::kFloat32}[random() % 3];
    if (seed % 3 == 1)
      codec = {Codec::Kind::kFixed, static_cast<int>(2 + random() % 7), codec.channel_axis};
    expect_conforms(make_sample(dtype, shape, static_cast<Pattern>(random() % kPatterns), seed),
                    codec);
  }
}

// Noise makes a string grow, or only get ahead of its numbers, in every kind of part.
TEST_P(Conformance, PatchesOfNoiseCostLittle) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kFloat64}) {
    for (const Pattern pattern : {Pattern::kChannels, Pattern::kSparse}) {
      for (const std::int64_t rows : {512, 389}) {
        const Shape shape{size_of(dtype) == 2 ? 43 : 1, rows, 64};  // Enough for tall tiles.
        Sample sample = make_sample(dtype, shape, pattern);
        const std::size_t clean = encode_on(device(), sample, {}).size();
        const Bytes noise = make_sample(dtype, shape, Pattern::kRandomBytes).bytes;
        const std::size_t size = size_of(dtype);
        for (std::size_t at = 0; at < noise.size(); ++at) {
          const std::size_t row = at / size / 64 % rows;
          const std::size_t column = at / size % 32;
          if (column < 2 ? row < 200 : column < 4 && row % 64 < 10) sample.bytes[at] = noise[at];
        }
        expect_conforms(sample, {});
        EXPECT_LT(encode_on(device(), sample, {}).size(), clean + noise.size() / 12);
      }
    }
  }
}

// A few lanes hold noise, so that their bitstreams are raw. Others have values that no sample saw.
TEST_P(Conformance, EightBitFloatsOfAnySkewComeNearTheirEntropy) {
  for (const double ratio : {0.02, 0.1, 0.5, 0.9}) {
    for (const std::int64_t size : {70'001, 1 << 21}) {
      std::mt19937 random(size);
      std::geometric_distribution<unsigned> values(ratio);
      Sample sample{DType::kFloat8E4M3, {size}, Bytes(size)};
      for (std::byte& byte : sample.bytes) byte = std::byte(values(random) * 37);
      expect_conforms(sample, {});
      const double entropy = -std::log2(ratio) - (1 - ratio) / ratio * std::log2(1 - ratio);
      EXPECT_LT(8.0 * encode_on(device(), sample, {}).size() / size, std::max(entropy, 1.0) + 0.4);
      for (std::size_t at = 0; at < sample.bytes.size(); ++at) {
        if (at % 128 < 8 || at % 9973 == 0) sample.bytes[at] = std::byte(random());
      }
      expect_conforms(sample, {});
    }
  }
}

TEST_P(Conformance, SeededRandomPanels) {
  for (unsigned seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Shape shape(1 + random() % 4);
    std::int64_t room = 1 << 17;
    for (std::int64_t& size : shape) {
      size =
          1 + static_cast<std::int64_t>(random() % std::min<std::int64_t>(room, 4 << random() % 8));
      room /= size;
    }
    const auto dtype = static_cast<DType>(1 + random() % 14);
    const Codec codec{.kind = Codec::Kind::kBounded,
                      .bound = std::ldexp(1.3, 6 - static_cast<int>(random() % 50))};
    const auto pattern =
        seed % 2 == 0 ? Pattern::kSmooth : static_cast<Pattern>(random() % kPatterns);
    expect_conforms(make_sample(dtype, shape, pattern, seed), codec);
  }
}

TEST_P(Conformance, AnyAlignment) {
  for (const auto& [spec, dtype] : {std::pair("raw", DType::kFloat16),
                                    {"lossless", DType::kBFloat16},
                                    {"lossless", DType::kFloat64},
                                    {"lossless", DType::kInt8},
                                    {"bounded:1", DType::kInt16},
                                    {"bounded:1e-12", DType::kFloat64},
                                    {"fixed:4", DType::kBFloat16},
                                    {"fixed:5", DType::kFloat32}}) {
    const Codec codec = Codec::parse(spec);
    const Sample sample = make_sample(dtype, {200, 128});
    const Bytes frame = encode_on(device(), sample, codec);
    const Bytes restored = decode_on(device(), frame);
    for (const std::size_t offset : {1, 2, 4, 8}) {
      SCOPED_TRACE(std::string(spec) + " at " + std::to_string(offset));
      Bytes padded(sample.bytes.size() + 16, std::byte{0x5A});
      std::ranges::copy(sample.bytes, &padded[offset]);
      const Buffer memory(device(), padded);
      const TensorView view{memory.data() + offset, dtype, sample.shape, device()};
      EXPECT_TRUE(bytes_of(encode(view, codec, device())) == frame);

      Bytes shifted(offset);
      shifted.insert(shifted.end(), frame.begin(), frame.end());
      memory.write(Bytes(padded.size(), std::byte{0x5A}));
      decode(Frame::view(std::span(shifted).subspan(offset)), view);
      std::ranges::copy(restored, &padded[offset]);
      EXPECT_TRUE(memory.read() == padded);
    }
  }
}

TEST_P(Conformance, ViewsWithAnyStrides) {
  const Sample base = make_sample(DType::kFloat16, {150, 70});
  const Buffer memory(device(), base.bytes);
  struct Case {
    std::int64_t first, rows, columns, row_step, column_step;
  };
  for (const Case& c : {Case{0, 70, 150, 1, 70},
                        {3, 50, 30, 210, 2},
                        {0, 150, 70, 0, 1},
                        {150 * 70 - 1, 150, 70, -70, -1}}) {
    Sample dense{base.dtype, {c.rows, c.columns}, Bytes(2 * c.rows * c.columns)};
    Bytes written(base.bytes.size());
    for (std::int64_t i = 0; i < c.rows * c.columns; ++i) {
      const std::int64_t at =
          2 * (c.first + i / c.columns * c.row_step + i % c.columns * c.column_step);
      std::memcpy(&dense.bytes[2 * i], &base.bytes[at], 2);
      std::memcpy(&written[at], &base.bytes[at], 2);
    }
    TensorView view{memory.data() + 2 * c.first,
                    base.dtype,
                    dense.shape,
                    device(),
                    {c.row_step, c.column_step}};
    const Frame frame = encode(view, {}, device());
    EXPECT_TRUE(decode_on(device(), bytes_of(frame)) == dense.bytes);

    const Buffer out(device(), Bytes(base.bytes.size()));
    view.data = out.data() + 2 * c.first;
    if (c.row_step == 0) {
      EXPECT_TRUE(refuses("expanded", [&] { decode(frame, view); }));
    } else {
      decode(frame, view);
      EXPECT_TRUE(out.read() == written);
    }
  }
}

TEST_P(Conformance, ANamedChannelAxisFindsTheChannels) {
  const Sample last = make_sample(DType::kBFloat16, {2, 20 * 20, 64});
  Sample planar{last.dtype, {2, 64, 20, 20}, Bytes(last.bytes.size())};
  gather(with_axis_last(last.view(), 1), planar.bytes.data(), {});
  const std::size_t named = encode_on(device(), planar, Codec::parse("lossless", 1)).size();
  EXPECT_EQ(named, encode_on(device(), last, {}).size());
  EXPECT_LT(named, encode_on(device(), planar, {}).size());
}

TEST_P(Conformance, RandomBytesGrowByUnderOnePercent) {
  constexpr std::size_t kFixedHeader = 64;
  for (const Shape& shape : {Shape{5},
                             {1000},
                             {100001},
                             {128, 64},
                             {40, 128, 63},
                             {128, 2049},
                             {513, 65},
                             {8193, 1},
                             {5, 17, 33},
                             {300, 13}}) {
    for (const DType dtype : {DType::kUInt8, DType::kBFloat16, DType::kFloat64}) {
      const Sample sample = make_sample(dtype, shape, Pattern::kRandomBytes);
      for (const char* spec : {"raw", "lossless", "bounded:0"}) {
        EXPECT_LE(encode_on(device(), sample, Codec::parse(spec)).size(),
                  sample.bytes.size() * 101 / 100 + kFixedHeader)
            << spec << " " << describe(dtype, shape);
      }
    }
  }
}

TEST_P(Conformance, LosslessFindsWhatThereIsToFind) {
  const auto ratio = [](DType dtype, Pattern pattern) {
    const Sample sample = make_sample(dtype, {4, 512, 64}, pattern);
    return static_cast<double>(sample.bytes.size()) / encode_on(device(), sample, {}).size();
  };
  EXPECT_GT(ratio(DType::kBFloat16, Pattern::kChannels), 1.5);
  EXPECT_GT(ratio(DType::kFloat16, Pattern::kChannels), 1.17);
  EXPECT_GT(ratio(DType::kBFloat16, Pattern::kSparse), 3);
  EXPECT_GT(ratio(DType::kFloat32, Pattern::kCoarse), 3);
  EXPECT_GT(ratio(DType::kInt8, Pattern::kChannels), 1.3);
  EXPECT_GT(ratio(DType::kInt64, Pattern::kConstant), 1000);
  EXPECT_GT(ratio(DType::kBFloat16, Pattern::kZeros), 900);
}

WL_RUN_EVERYWHERE(Conformance);

// Zeros, with real values at both ends. Untouched pages of zeros take no memory.
void expect_round_trip_past_4_gib(Device device, DType dtype) {
  const Shape shape{66000, 512, 64};
  const Sample end = make_sample(dtype, {3, 512, 64});
  const std::size_t bytes = size_of(end.dtype, shape);
  const std::size_t last = bytes - end.bytes.size();
  const std::unique_ptr<std::byte, decltype(&std::free)> host(
      static_cast<std::byte*>(std::calloc(bytes, 1)), &std::free);
  ASSERT_NE(host, nullptr);
  for (const std::size_t at : {std::size_t{0}, last}) std::ranges::copy(end.bytes, host.get() + at);
  TensorView view{host.get(), end.dtype, shape};
  const Buffer there(device, std::span(host.get(), device.is_cuda() ? bytes : 0));
  if (device.is_cuda()) view = there.like(view);

  const Frame frame = encode(view, {}, Device::cpu());
  for (const std::size_t at : {std::size_t{0}, bytes / 2, last})
    std::memset(host.get() + at, 1, end.bytes.size());
  if (device.is_cuda()) there.write({host.get(), bytes});
  decode(frame, view);
  if (device.is_cuda()) there.read({host.get(), bytes});
  EXPECT_EQ(std::memcmp(host.get(), end.bytes.data(), end.bytes.size()), 0);
  EXPECT_EQ(std::memcmp(host.get() + last, end.bytes.data(), end.bytes.size()), 0);
  const std::byte* zeros = host.get() + end.bytes.size();
  EXPECT_EQ(*zeros, std::byte{0});
  EXPECT_EQ(std::memcmp(zeros, zeros + 1, last - end.bytes.size() - 1), 0);
}

TEST(Huge, OnTheHost) { expect_round_trip_past_4_gib(Device::cpu(), DType::kBFloat16); }
TEST_F(OnGpu, Huge) { expect_round_trip_past_4_gib(kGpu, DType::kBFloat16); }
TEST_F(OnGpu, HugeInPanels) { expect_round_trip_past_4_gib(kGpu, DType::kInt16); }

}  // namespace
}  // namespace widelane::test
