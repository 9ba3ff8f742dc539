// The bound holds for every value, and prediction finds what the axes hold.
#include <cfloat>
#include <cmath>
#include <cstring>

#include "core/dtype.hpp"
#include "samples.hpp"

namespace widelane::test {
namespace {

Codec bounded(double bound) { return {.kind = Codec::Kind::kBounded, .bound = bound}; }

template <class T, class Value>
Sample sample_of(DType dtype, const Shape& shape, Value value) {
  Sample sample{dtype, shape, Bytes(size_of(dtype, shape))};
  for (std::size_t i = 0; i < sample.bytes.size() / sizeof(T); ++i)
    store(&sample.bytes[i * sizeof(T)], static_cast<T>(value(i)));
  return sample;
}

class Bounded : public Everywhere {
 protected:
  /// Checks the promise, and returns the frame's bits a value.
  static double bits_of(const Sample& sample, const Codec& codec) {
    SCOPED_TRACE(codec.spec() + " " + describe(sample.dtype, sample.shape));
    const Bytes frame = encode_on(device(), sample, codec);
    EXPECT_TRUE(is_within(codec.bound, sample, decode_on(device(), frame)));
    return 8.0 * frame.size() * size_of(sample.dtype) / sample.bytes.size();
  }
};

TEST_P(Bounded, HoldsForEveryValueOfTheSmallTypes) {
  for (const double bound : {0.0, 5e-324, 3e-8, 1e-3, 0.4999, 0.5, 1.0, 2.9, 127.0, 4e4, DBL_MAX}) {
    for (const DType dtype : {DType::kUInt16, DType::kInt16, DType::kFloat16, DType::kBFloat16})
      EXPECT_LT(bits_of(sample_of<u16>(dtype, {65536}, std::identity{}), bounded(bound)), 8);
    for (const DType dtype : {DType::kUInt8, DType::kInt8, DType::kFloat8E4M3, DType::kFloat8E5M2})
      EXPECT_LT(bits_of(sample_of<u8>(dtype, {64, 256}, std::identity{}), bounded(bound)), 4);
  }
}

TEST_P(Bounded, PicturesGetTheSameFramesEverywhere) {
  for (const Shape& shape : {Shape{300, 131}, {40, 50}, {70, 45, 2}, {370, 45, 3}, {5, 40, 33}}) {
    for (const DType dtype : {DType::kUInt8, DType::kInt8}) {
      const auto sample = sample_of<u8>(dtype, shape, [](u64 i) { return i / 40 + i * i % 7; });
      for (const Codec& codec : {Codec{Codec::Kind::kLossless}, bounded(1), bounded(20)}) {
        EXPECT_LT(bits_of(sample, codec), 6);
        EXPECT_TRUE(encode_on(device(), sample, codec) == encode_on(Device::cpu(), sample, codec));
      }
    }
  }
}

TEST_P(Bounded, HoldsAtTheEndsOfEachIntegerType) {
  std::mt19937_64 random(1);
  for (const double bound : {0.0, 1.0, 1000.5, 2147483647.0, 1e10, 4.7e18, 9.3e18, 1e300}) {
    // A ramp that passes from the largest value to the smallest, signed or not.
    for (const u64 end : {u64{0}, u64{1} << 31, u64{1} << 63}) {
      const auto value = [&](u64 i) { return end + (i - 1000) * 3 + random() % 3; };
      for (const DType dtype : {DType::kInt64, DType::kUInt64})
        EXPECT_LT(bits_of(sample_of<u64>(dtype, {2000}, value), bounded(bound)), 12);
      for (const DType dtype : {DType::kInt32, DType::kUInt32})
        EXPECT_LT(bits_of(sample_of<u32>(dtype, {2000}, value), bounded(bound)), 12);
    }
  }
}

TEST_P(Bounded, HoldsAtEveryScaleOfValueAndBound) {
  std::mt19937_64 random(2);
  std::uniform_real_distribution<double> unit;
  for (unsigned trial = 0; trial < 600; ++trial) {
    const bool single = trial % 2 == 0;
    const int exponent =
        single ? static_cast<int>(random() % 280) - 152 : static_cast<int>(random() % 2100) - 1076;
    const double grain = trial % 3 == 0 ? std::ldexp(1.0, -static_cast<int>(random() % 20)) : 0;
    const auto value = [&](std::size_t i) {
      const double wave = std::sin(0.01 * i) + 0.001 * unit(random);
      return std::ldexp(grain > 0 ? std::round(wave / grain) * grain : wave, exponent);
    };
    const double bound =
        std::min(std::ldexp(trial % 5 == 0 ? 1 : 1 + unit(random),
                            exponent + 3 - static_cast<int>(random() % (single ? 30 : 60))),
                 DBL_MAX);
    bits_of(single ? sample_of<float>(DType::kFloat32, {1500}, value)
                   : sample_of<double>(DType::kFloat64, {1500}, value),
            bounded(bound));
  }
}

TEST_P(Bounded, GapsAndFillValuesStayExactAndCostLittle) {
  const auto field = [](float gap, std::size_t every) {
    return sample_of<float>(DType::kFloat32, {256, 256}, [=](std::size_t i) {
      return i % every == 1 ? gap : 20 + std::sin(0.05F * (i % 256)) + 0.01F * (i >> 8);
    });
  };
  const double plain = bits_of(field(0, 1), bounded(0.001));
  EXPECT_LT(plain, 3);
  for (const float gap : {NAN, -INFINITY, 1e30F, -FLT_MAX})
    EXPECT_LT(bits_of(field(gap, 997), bounded(0.001)), plain + 0.5) << gap;
}

TEST_P(Bounded, ABoundAboveTheRangeLeavesOnlyTheIndex) {
  for (const DType dtype : {DType::kInt8, DType::kInt64, DType::kBFloat16, DType::kFloat64})
    EXPECT_LT(bits_of(make_sample(dtype, {4, 256, 128}), bounded(1e4)), 0.02);
}

TEST_P(Bounded, WholeNumbersInFloatsCostWhatIntegersDo) {
  const auto value = [](std::size_t i) { return std::round(900 * std::sin(0.02 * i)); };
  for (const double bound : {0.0, 1e-9, 0.3, 2.0}) {
    const auto positive = [&](std::size_t i) { return value(i) + 1000; };
    EXPECT_NEAR(bits_of(sample_of<float>(DType::kFloat32, {20000}, positive), bounded(bound)),
                bits_of(sample_of<int>(DType::kInt32, {20000}, positive), bounded(bound)), 0.05);
  }
}

TEST_P(Bounded, PredictionNeedsNoHintAboutTheAxes) {
  for (const Shape& shape : std::vector<Shape>{{50000},
                                               {20000, 3},
                                               {9000, 7},
                                               {3, 20000},
                                               {200, 300},
                                               {150, 130, 3},
                                               {3, 150, 130},
                                               {2, 70, 90, 4},
                                               {2, 3, 70, 90},
                                               {37, 41, 45},
                                               {150, 1, 130, 1}}) {
    // Bytes alone would take over ten bits.
    const Sample sample = make_sample(DType::kInt16, shape, Pattern::kSmooth);
    const double exact = bits_of(sample, {});
    EXPECT_LT(exact, 5.5) << describe(sample.dtype, shape);
    EXPECT_LT(bits_of(sample, bounded(8)), exact - 1.5) << describe(sample.dtype, shape);
  }
}

TEST_P(Bounded, RegularTimestampsTakeAlmostNothing) {
  const auto nanoseconds = [](u64 i) { return 1'700'000'000'000'000'000 + i * 1'000'000; };
  EXPECT_LT(bits_of(sample_of<u64>(DType::kInt64, {100000}, nanoseconds), {}), 0.5);
}

TEST_P(Bounded, LosslessKeepsBytePlanesForWhatPredictionWouldHarm) {
  std::mt19937 random(3);
  const auto label = [&](std::size_t) { return std::array{0, 77, 200, 255}[random() % 4]; };
  EXPECT_LT(bits_of(sample_of<u8>(DType::kUInt8, {512, 512}, label), {}), 2.1);
}

WL_RUN_EVERYWHERE(Bounded);

TEST(BoundedCodec, RefusesWhatItCannotPromise) {
  for (const DType dtype : {DType::kBool, DType::kComplex64, DType::kFloat4E2M1x2})
    EXPECT_TRUE(refuses("integers and real", [&] { max_frame_bytes(bounded(1), dtype, {4}); }));
  for (const double bound : {-1.0, double{NAN}, double{INFINITY}})
    EXPECT_TRUE(refuses("finite", [&] { max_frame_bytes(bounded(bound), DType::kInt8, {4}); }));
  EXPECT_TRUE(
      refuses("only the bounded", [] { max_frame_bytes({.bound = 1}, DType::kInt8, {4}); }));
}

TEST(BoundedCodec, TheLongestHeaderHoldsItsBound) {
  Shape shape(kMaxRank, 1);
  std::fill_n(shape.begin(), 5, 128);
  shape.back() = 0;
  const Bytes frame = encode_on(Device::cpu(), {DType::kInt8, shape, {}}, bounded(0.1));
  EXPECT_EQ(Frame::view(frame).info().codec, bounded(0.1));
}

}  // namespace
}  // namespace widelane::test
