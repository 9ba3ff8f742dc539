#include "samples.hpp"

#include <cmath>

#include "codec/fixed/arithmetic.hpp"
#include "kit/value.hpp"

namespace widelane::test {
namespace {

u64 bits_for(const DTypeTraits& traits, float value, std::mt19937_64& random) {
  if (traits.number == Number::kOpaque) return static_cast<u64>(std::lround(value * 6));
  if (traits.number == Number::kFloat64)
    return bits_as<u64>(double{value}) | (value == 0 ? 0 : random() >> 35);
  u64 bits = 0;
  fixed::with_float(traits.number,
                    [&]<class Float>(Float) { bits = fixed::saturate<Float>(value); });
  return bits;
}

// A NaN with a payload, -0, a subnormal, all ones, or anything.
u64 special(const DTypeTraits& traits, std::mt19937_64& random) {
  const u64 choices[] = {traits.nan | 5, u64{1} << (8 * traits.number_bytes - 1), 1, ~u64{0},
                         random()};
  return choices[random() % std::size(choices)];
}

// A slow wave along each axis, with a little noise.
std::vector<float> smooth_values(const Shape& shape, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> noise(0, 0.25F);
  std::vector<float> values(size_of(DType::kUInt8, shape));
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = noise(random);
    for (std::size_t axis = shape.size(), rest = i; axis-- > 0; rest /= shape[axis])
      values[i] += 100 * std::sin(0.02F * static_cast<float>(rest % shape[axis]) + axis);
  }
  return values;
}

}  // namespace

std::vector<float> channel_values(const Shape& shape, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(size_of(DType::kUInt8, shape));
  const std::size_t channels = shape.empty() ? 1 : shape.back();
  for (std::size_t channel = 0; channel < channels; ++channel) {
    const float spread = std::exp(0.5F * normal(random));
    const float mean = spread * normal(random);
    for (std::size_t i = channel; i < values.size(); i += channels)
      values[i] = mean + spread * normal(random);
  }
  return values;
}

Sample make_sample(DType dtype, const Shape& shape, Pattern pattern, unsigned seed) {
  const DTypeTraits& traits = traits_of(dtype);
  Sample sample{dtype, shape, Bytes(size_of(dtype, shape))};
  Shape numbers = shape.empty() ? Shape{1} : shape;
  numbers.back() *= traits.bytes / traits.number_bytes;
  const std::vector<float> values =
      (pattern == Pattern::kSmooth ? smooth_values : channel_values)(numbers, seed);
  std::mt19937_64 random(seed);
  for (std::size_t i = 0; i < values.size(); ++i) {
    u64 bits = bits_for(
        traits,
        pattern == Pattern::kSparse ? values[i] * (values[i] > 0.5F ? 1.0F : 0.0F) : values[i],
        random);
    if (pattern == Pattern::kRandomBytes) bits = random();
    if (pattern == Pattern::kZeros) bits = 0;
    if (pattern == Pattern::kConstant) bits = 0x3F213F433C653C87;
    if (pattern == Pattern::kSpecials && random() % 50 == 0) bits = special(traits, random);
    if (pattern == Pattern::kCoarse) bits &= ~u64{0} << (4 * traits.number_bytes);
    std::memcpy(&sample.bytes[i * traits.number_bytes], &bits, traits.number_bytes);
  }
  return sample;
}

Sample from_floats(DType dtype, const Shape& shape, const std::vector<float>& values) {
  Sample sample{dtype, shape, Bytes(size_of(dtype, shape))};
  fixed::with_float(traits_of(dtype).number, [&]<class Float>(Float) {
    using Bits = typename Float::Bits;
    constexpr auto kInfinity = static_cast<Bits>(sizeof(Bits) == 4        ? 0x7F800000
                                                 : Float::kLargest > 1e5F ? 0x7F80
                                                                          : 0x7C00);
    for (std::size_t i = 0; i < values.size(); ++i) {
      const Bits bits = std::isnan(values[i])   ? kInfinity + 1
                        : std::isinf(values[i]) ? kInfinity
                                                : fixed::saturate<Float>(values[i]);
      store(&sample.bytes[i * sizeof bits], bits);
    }
  });
  return sample;
}

std::vector<float> to_floats(DType dtype, const Bytes& bytes) {
  std::vector<float> values(bytes.size() / size_of(dtype));
  fixed::with_float(traits_of(dtype).number, [&]<class Float>(Float) {
    using Bits = typename Float::Bits;
    for (std::size_t i = 0; i < values.size(); ++i)
      values[i] = Float::widen(load<Bits>(&bytes[i * sizeof(Bits)]));
  });
  return values;
}

double relative_error(const std::vector<float>& found, const std::vector<float>& wanted) {
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    error += std::pow(found.at(i) - wanted[i], 2);
    size += std::pow(wanted[i], 2);
  }
  return std::sqrt(error / size);
}

testing::AssertionResult is_within(double bound, const Sample& original, const Bytes& restored) {
  const std::size_t size = size_of(original.dtype);
  for (std::size_t at = 0; at < restored.size(); at += size) {
    if (std::memcmp(&original.bytes[at], &restored[at], size) == 0) continue;
    const long double before = bench::value_of(original.dtype, &original.bytes[at]);
    const long double after = bench::value_of(original.dtype, &restored[at]);
    if (bound == 0 || !(std::abs(after - before) <= bound)) {
      return testing::AssertionFailure()
             << "value " << at / size << " went from " << before << " to " << after;
    }
  }
  return testing::AssertionSuccess();
}

Bytes bytes_of(const Frame& frame) {
  Bytes bytes(frame.size());
  frame.copy_to(bytes);
  return bytes;
}

Bytes encode_on(Device device, const Sample& sample, const Codec& codec) {
  const Buffer tensor(device, sample.bytes);
  return bytes_of(encode(tensor.like(sample.view()), codec, device));
}

Bytes decode_on(Device device, const Bytes& frame) {
  const Frame view = Frame::view(frame);
  const FrameInfo& info = view.info();
  const Buffer out(device, Bytes(size_of(info.dtype, info.shape), std::byte{0xA5}));
  decode(view, {out.data(), info.dtype, info.shape, device});
  return out.read();
}

void Everywhere::SetUp() {
  limit_cpu_level(GetParam().level);
  if (device().is_cuda() ? gpu_count() == 0 : cpu_level() != GetParam().level) {
    GTEST_SKIP() << "this machine lacks " << GetParam().name;
  }
}

}  // namespace widelane::test
