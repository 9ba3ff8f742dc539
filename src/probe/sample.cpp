#include "probe/sample.hpp"

#include <cmath>
#include <random>

#include "codec/fixed/arithmetic.hpp"

namespace widelane::probing {

std::vector<std::byte> synthetic_kv() {
  std::vector<std::byte> bytes(2 * kSampleHeads * kSampleTokens * kSampleChannels);
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  for (std::int64_t channel = 0; channel < kSampleHeads * kSampleChannels; ++channel) {
    const float spread = std::exp(0.5F * normal(random));
    const float mean = 0.7F * spread * normal(random);
    for (std::int64_t token = 0; token < kSampleTokens; ++token) {
      const std::int64_t row = channel / kSampleChannels * kSampleTokens + token;
      store(&bytes[2 * (row * kSampleChannels + channel % kSampleChannels)],
            fixed::BFloat16::narrow(mean + spread * normal(random)));
    }
  }
  return bytes;
}

}  // namespace widelane::probing
