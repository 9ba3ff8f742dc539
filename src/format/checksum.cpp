#include "format/checksum.hpp"

#include <array>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "core/cpu_level.hpp"

namespace widelane {
namespace {

#ifdef __x86_64__
// Keys are precomputed for this many quads, which covers a full tile of 32-bit numbers.
constexpr u32 kTabulated = 8192;
constexpr auto kKeys = [] {
  std::array<Quad, kTabulated> keys{};
  for (u32 place = 0; place < kTabulated; ++place) keys[place] = checksum_keys(place);
  return keys;
}();

// Sums the terms of the first `quads` quads, two at a time, so `quads` must be even.
__attribute__((target("avx2"))) u64 sum_tabulated(const std::byte* bytes, std::size_t quads) {
  __m256i sums{};
  for (std::size_t place = 0; place < quads; place += 2) {
    const __m256i words =
        _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes + place * sizeof(Quad)));
    const __m256i keys = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(&kKeys[place]));
    const __m256i odd = _mm256_mul_epu32(_mm256_srli_epi64(words, 32), _mm256_srli_epi64(keys, 32));
    sums = _mm256_add_epi64(sums, _mm256_add_epi64(_mm256_mul_epu32(words, keys), odd));
  }
  u64 parts[4];
  std::memcpy(parts, &sums, sizeof parts);
  return parts[0] + parts[1] + parts[2] + parts[3];
}
#endif

}  // namespace

u64 checksum(std::span<const std::byte> bytes, u64 seed, u64 position) {
  const std::size_t quads = bytes.size() / sizeof(Quad);
  std::size_t place = 0;
  u64 sum = 0;
#ifdef __x86_64__
  if (cpu_level() >= CpuLevel::kAvx2) {
    place = lesser<std::size_t>(quads - quads % 2, kTabulated);
    sum = sum_tabulated(bytes.data(), place);
  }
#endif
  for (; place < quads; ++place)
    sum += checksum_term(load<Quad>(&bytes[place * sizeof(Quad)]), static_cast<u32>(place));
  if (const auto rest = bytes.subspan(quads * sizeof(Quad)); !rest.empty()) {
    Quad last{};
    std::memcpy(&last, rest.data(), rest.size());
    sum += checksum_term(last, static_cast<u32>(quads));
  }
  return seal_checksum(sum, bytes.size(), seed, position);
}

}  // namespace widelane
