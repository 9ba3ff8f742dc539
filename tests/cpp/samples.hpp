// Seeded tensors, and the places where a test can code them.
#pragma once

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "core/cpu_level.hpp"
#include "kit/buffer.hpp"
#include "kit/sample.hpp"
#include "widelane/widelane.hpp"

namespace widelane::test {

using bench::Buffer;
using bench::Sample;
using Bytes = std::vector<std::byte>;

inline double resident_mebibytes() {
  double pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * static_cast<double>(sysconf(_SC_PAGESIZE)) / (1 << 20);
}

enum class Pattern {
  kChannels,
  kSparse,
  kRandomBytes,
  kZeros,
  kConstant,
  kSpecials,
  kCoarse,
  kSmooth,
  kCount
};

Sample make_sample(DType dtype, const Shape& shape, Pattern pattern = Pattern::kChannels,
                   unsigned seed = 1);
/// For the dtypes that `fixed` takes.
Sample from_floats(DType dtype, const Shape& shape, const std::vector<float>& values);
std::vector<float> to_floats(DType dtype, const Bytes& bytes);
/// Normal values, with a mean and a spread for each position along the last axis.
std::vector<float> channel_values(const Shape& shape, unsigned seed = 1);

/// The relative RMS error. It is NaN if any value is.
double relative_error(const std::vector<float>& found, const std::vector<float>& wanted);
/// Whether finite values are within `bound`, and all others, or all at 0, have the same bits.
testing::AssertionResult is_within(double bound, const Sample& original, const Bytes& restored);

Bytes bytes_of(const Frame& frame);
Bytes encode_on(Device device, const Sample& sample, const Codec& codec);
Bytes decode_on(Device device, const Bytes& frame);

/// Whether `call` throws an E whose message contains `words`.
template <class E = Error>
testing::AssertionResult refuses(const std::string& words, const std::function<void()>& call) {
  try {
    call();
  } catch (const E& error) {
    if (std::string(error.what()).find(words) != std::string::npos)
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << "it said: " << error.what();
  }
  return testing::AssertionFailure() << "it did not throw";
}

struct Place {
  const char* name;
  Device device;
  CpuLevel level;
};

inline void PrintTo(const Place& place, std::ostream* out) { *out << place.name; }

class Everywhere : public testing::TestWithParam<Place> {
 protected:
  void SetUp() override;
  void TearDown() override { limit_cpu_level(CpuLevel::kAvx512); }

  [[nodiscard]] static Device device() { return GetParam().device; }
  /// Runs `call` on the plainest CPU code, which every other place must agree with.
  template <class Call>
  static auto on_baseline(Call call) {
    limit_cpu_level(CpuLevel::kBaseline);
    auto result = call();
    limit_cpu_level(GetParam().level);
    return result;
  }
};

inline constexpr Place kPlaces[] = {{"Baseline", Device::cpu(), CpuLevel::kBaseline},
                                    {"Avx2", Device::cpu(), CpuLevel::kAvx2},
                                    {"Avx512", Device::cpu(), CpuLevel::kAvx512},
                                    {"Gpu", Device::cuda(), CpuLevel::kAvx512}};

#define WL_RUN_EVERYWHERE(Suite) \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::ValuesIn(kPlaces), testing::PrintToStringParamName())

#define WL_RUN_ON_EACH_DEVICE(Suite)                                           \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::Values(kPlaces[0], kPlaces[3]), \
                           testing::PrintToStringParamName())

class OnGpu : public testing::Test {
 protected:
  static constexpr Device kGpu = Device::cuda();

  void SetUp() override {
    if (gpu_count() == 0) GTEST_SKIP() << "needs a GPU";
  }
};

}  // namespace widelane::test
