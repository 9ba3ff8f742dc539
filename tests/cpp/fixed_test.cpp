// What `fixed` loses, and what it must not.
#include <cmath>
#include <limits>

#include "samples.hpp"

namespace widelane::test {
namespace {

using Floats = std::vector<float>;

// The relative error of Lloyd-Max levels on a normal distribution, from 2 bits up.
constexpr double kIdealError[] = {0.343, 0.186, 0.0975, 0.0500, 0.0254, 0.0128, 0.0064};

class Fixed : public Everywhere {
 protected:
  struct Trip {
    Floats before, after;
    double bits;

    [[nodiscard]] double error(std::size_t first = 0, std::size_t end = ~std::size_t{0}) const {
      double lost = 0;
      double energy = 0;
      for (std::size_t i = first; i < std::min(end, before.size()); ++i) {
        if (!std::isfinite(before[i])) continue;
        lost += std::pow(double{after[i]} - before[i], 2);
        energy += std::pow(double{before[i]}, 2);
      }
      return lost == 0 ? 0 : std::sqrt(lost / energy);
    }
    [[nodiscard]] double row_error(std::size_t row, std::size_t width) const {
      return error(row * width, (row + 1) * width);
    }
  };

  static Trip trip(const Floats& values, const Shape& shape, int bits = 4,
                   DType dtype = DType::kBFloat16) {
    const Sample sample = from_floats(dtype, shape, values);
    const Bytes frame = encode_on(device(), sample, {Codec::Kind::kFixed, bits});
    return {to_floats(dtype, sample.bytes), to_floats(dtype, decode_on(device(), frame)),
            8.0 * frame.size() / values.size()};
  }
};

TEST_P(Fixed, BeatsTheIdealPlainQuantiserAtEveryWidth) {
  const Shape shape{3, 384, 64};
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    for (int bits = 2; bits <= 8; ++bits) {
      const Trip result = trip(channel_values(shape), shape, bits, dtype);
      EXPECT_LT(result.error(), 0.8 * kIdealError[bits - 2]) << bits;
      EXPECT_LT(result.bits, bits + (dtype == DType::kFloat32 ? 0.8 : 0.6)) << bits;
    }
  }
}

TEST_P(Fixed, FewRowsHaveTheStatedSizeAndError) {
  struct Limit {
    Shape shape;
    double extra_bits;
  };
  for (const auto& [shape, extra_bits] : {Limit{{1, 576}, 1.2},
                                          {{16, 576}, 0.6},
                                          {{64, 576}, 1.7},
                                          {{3, 1, 64}, 3.1},
                                          {{3, 16, 64}, 0.8},
                                          {{3, 64, 64}, 1.7}}) {
    for (const int bits : {2, 4, 6, 8}) {
      const Trip result = trip(channel_values(shape), shape, bits);
      EXPECT_LT(result.bits, bits + extra_bits) << testing::PrintToString(shape);
      EXPECT_LT(result.error(), 1.15 * kIdealError[bits - 2]) << testing::PrintToString(shape);
    }
  }
}

TEST_P(Fixed, TheFirstFourRowsOfEachHeadAreExact) {
  for (const std::int64_t rows : {64, 384, 1500}) {
    const Trip result = trip(channel_values({2, rows, 128}), {2, rows, 128});
    for (const std::int64_t first : {std::int64_t{0}, rows})
      EXPECT_EQ(result.error(first * 128, (first + 4) * 128), 0);
  }
}

TEST_P(Fixed, HugeRowsAreExactAndHarmNoOthers) {
  const Shape shape{400, 128};
  Floats values = channel_values(shape);
  const double calm = trip(values, shape).error(10 * 128, 200 * 128);
  for (const std::size_t row : {0, 217, 301}) values[row * 128 + 5] = 30000;
  const Trip result = trip(values, shape);
  for (const std::size_t row : {0, 217, 301}) EXPECT_EQ(result.row_error(2 * row, 64), 0);
  EXPECT_LT(result.error(10 * 128, 200 * 128), 1.03 * calm);
}

TEST_P(Fixed, AHugeChannelDoesNotDrownTheOthers) {
  const Shape shape{384, 64};
  Floats values = channel_values(shape);
  for (std::size_t i = 7; i < values.size(); i += 64) values[i] += 3000;
  Trip result = trip(values, shape, 4, DType::kFloat32);
  for (std::size_t i = 7; i < values.size(); i += 64) result.before[i] = NAN;
  EXPECT_LT(result.error(), kIdealError[2]);
}

TEST_P(Fixed, NonFiniteValuesStaySoAndSpreadNowhere) {
  for (const Shape& shape : {Shape{300, 64}, {300, 40}, {9, 40}}) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
      Floats values = channel_values(shape);
      values[5] = values[200] = INFINITY;
      std::fill(values.end() - shape[1], values.end(), NAN);
      const Trip result = trip(values, shape, 4, dtype);
      for (std::size_t i = 0; i < values.size(); ++i)
        ASSERT_EQ(std::isfinite(result.after[i]), std::isfinite(values[i])) << i;
      EXPECT_LT(result.error(), 2 * kIdealError[2]);
      if (shape[0] == 300) {
        EXPECT_LT(result.error(256), kIdealError[2]);
      }
    }
  }
}

TEST_P(Fixed, PaddingOfZerosStaysZeroAndCostsNothing) {
  const Shape shape{384, 64};
  Floats values = channel_values(shape);
  std::fill(values.begin() + 100 * 64, values.end(), 0);
  const Trip result = trip(values, shape);
  EXPECT_EQ(result.error(100 * 64), 0);
  EXPECT_LT(result.error(), 0.8 * kIdealError[2]);
}

TEST_P(Fixed, EqualValuesComeBackExactly) {
  EXPECT_EQ(trip(Floats(200 * 64, 1.2345F), {200, 64}, 2, DType::kFloat32).error(), 0);
}

TEST_P(Fixed, ScaleDoesNotMatter) {
  for (const Shape& shape : {Shape{200, 64}, {1000}}) {
    const double plain = trip(channel_values(shape), shape).error();
    for (const int exponent : {-105, -60, 60, 122}) {
      Floats values = channel_values(shape);
      for (float& value : values) value = std::ldexp(value, exponent);
      EXPECT_NEAR(trip(values, shape).error(), plain, 0.02 * plain) << exponent;
    }
  }
}

TEST_P(Fixed, TheLargestAndSmallestValuesStayFinite) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    for (const float size : {std::numeric_limits<float>::max(), 1e-40F}) {
      Floats values = channel_values({100, 64});
      for (float& value : values) value = std::copysign(size, value);
      const Trip result = trip(values, {100, 64}, 4, dtype);
      EXPECT_TRUE(
          std::ranges::all_of(result.after, [](float value) { return std::isfinite(value); }));
      EXPECT_LE(result.error(), size > 1 ? 0.2 : 1);
    }
  }
}

WL_RUN_EVERYWHERE(Fixed);

}  // namespace
}  // namespace widelane::test
