#include "format/checksum.hpp"

#include "core/cpu_level.hpp"

namespace widelane {
namespace {

WL_INLINE u64 sum_quads(const std::byte* bytes, std::size_t quads) {
  u64 sum = 0;
  u32 place = 0;
  for (std::size_t i = 0; i < quads; ++i, ++place) {
    const std::byte* at = bytes + i * sizeof(Quad);
    sum += checksum_term({load<u32>(at), load<u32>(at + 4), load<u32>(at + 8), load<u32>(at + 12)},
                         place);
  }
  return sum;
}

#ifdef __x86_64__
__attribute__((target("avx2")))
#endif
u64 sum_quads_wide(const std::byte* bytes, std::size_t quads) {
  return sum_quads(bytes, quads);
}

}  // namespace

u64 checksum(std::span<const std::byte> bytes, u64 seed, u64 position) {
  const std::size_t quads = bytes.size() / sizeof(Quad);
  u64 sum = cpu_level() >= CpuLevel::kAvx2 ? sum_quads_wide(bytes.data(), quads)
                                           : sum_quads(bytes.data(), quads);
  if (const auto rest = bytes.subspan(quads * sizeof(Quad)); !rest.empty()) {
    Quad last{};
    std::memcpy(&last, rest.data(), rest.size());
    sum += checksum_term(last, static_cast<u32>(quads));
  }
  return seal_checksum(sum, bytes.size(), seed, position);
}

}  // namespace widelane
