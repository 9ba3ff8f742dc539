// The stack of 16-bit rANS words on the CPU. Each step moves whole vectors, so the writer and the
// reader may both touch up to 64 bytes past the last word.
#pragma once

#include "codec/entropy/lanes_cpu.hpp"

namespace widelane::WL_LEVEL {

#if defined(__AVX2__) && !defined(__AVX512F__)
// AVX2 has no compress or expand instruction, so they are emulated by byte shuffles from a table
// that the mask indexes.
struct Shuffles {
  alignas(32) u8 compress[256][16];
  alignas(32) u8 expand[256][16];
};

inline constexpr Shuffles kShuffles = [] {
  Shuffles shuffles{};
  for (u32 mask = 0; mask < 256; ++mask) {
    u32 rank = 0;
    for (u32 byte = 0; byte < 16; ++byte) {
      if ((mask >> (byte / 2) & 1) == 0) continue;
      shuffles.compress[mask][rank] = static_cast<u8>(byte);
      shuffles.expand[mask][byte] = static_cast<u8>(rank++);
    }
  }
  return shuffles;
}();

WL_INLINE __m128i load_128(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}
#endif

/// Writes the low 16 bits of the chosen lanes to consecutive words.
WL_INLINE void compress_words(std::byte* to, Part values, u32 chosen) {
#if defined(__AVX512F__)
  const auto packed = (Part)_mm512_maskz_compress_epi32(chosen, (__m512i)values);
  store(to, __builtin_convertvector(packed, Vector<u16>));
#elif defined(__AVX2__)
  const auto low = (__m256i)(values & 0xFFFF);
  const __m128i words =
      _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
  store(to, _mm_shuffle_epi8(words, load_128(kShuffles.compress[chosen])));
#else
  WL_UNROLL
  for (u32 i = 0; i < kWidth; ++i) {
    store(to, static_cast<u16>(values[i]));
    to += std::size_t{chosen >> i & 1} * 2;
  }
#endif
}

/// Loads consecutive words into the chosen lanes. The other lanes get arbitrary values.
WL_INLINE Part expand_words(const std::byte* from, u32 chosen) {
#if defined(__AVX512F__)
  const __m256i words = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  return (Part)_mm512_maskz_expand_epi32(chosen, _mm512_maskz_cvtepu16_epi32(0xFFFF, words));
#elif defined(__AVX2__)
  return (Part)_mm256_cvtepu16_epi32(
      _mm_shuffle_epi8(load_128(from), load_128(kShuffles.expand[chosen])));
#else
  Part words;
  WL_UNROLL
  for (u32 i = 0; i < kWidth; ++i) {
    words[i] = load<u16>(from);
    from += std::size_t{chosen >> i & 1} * 2;
  }
  return words;
#endif
}

class WordWriter {
 public:
  WL_INLINE explicit WordWriter(std::byte* words) : words_(words) {}

  /// Pushes the low half of each chosen lane, the lowest lane first.
  WL_INLINE void push(const Mask& chosen, const Lanes& values) {
    WL_UNROLL
    for (u32 p = 0; p < kParts; ++p) {
      const u32 bits = bits_of(chosen.parts[p]);
      compress_words(words_ + 2 * std::size_t{count_}, values.parts[p], bits);
      count_ += __builtin_popcount(bits);
    }
  }
  [[nodiscard]] WL_INLINE u32 count() const { return count_; }

 private:
  std::byte* words_;
  u32 count_ = 0;
};

class WordReader {
 public:
  WL_INLINE void open(const std::byte* chunk, u32 offset, u32 count) {
    words_ = chunk + offset;
    left_ = count;
  }
  WL_INLINE void top_up() {}

  /// Undoes a push. Past the bottom of the stack it gives arbitrary words.
  WL_INLINE Lanes pop(const Mask& chosen) {
    Lanes words;
    WL_UNROLL
    for (u32 step = 0; step < kParts; ++step) {
      const u32 p = kParts - 1 - step;
      const u32 bits = bits_of(chosen.parts[p]);
      left_ -= __builtin_popcount(bits);
      words.parts[p] = expand_words(words_ + 2 * greater<std::int64_t>(left_, 0), bits);
    }
    return words;
  }
  /// Whether exactly all the words were popped.
  [[nodiscard]] WL_INLINE bool is_spent() const { return left_ == 0; }

 private:
  const std::byte* words_ = nullptr;
  std::int64_t left_ = 0;
};

}  // namespace widelane::WL_LEVEL
