// Finds a part's bitstreams in a chunk of prefix codes, from the lengths at the chunk's end.
#pragma once

#include "codec/lossless/bitstreams.hpp"

namespace widelane::WL_LEVEL {

/// Calls read(bitstreams, their lengths) for part `index` of a chunk of `length` bytes, whose head
/// must fit it. Returns false if the lengths do not add up to the chunk's, or if `read` does not
/// stop exactly at the end of every bitstream.
template <class Read>
WL_DEVICE bool read_bitstreams(const lossless::FloatHead& head, const std::byte* words, u32 length,
                               u32 parts, u32 index, Read read) {
  const auto lengths_of = [&](u32 k) WL_LAMBDA {
    const BitstreamReader fields(words + length - head.lengths_bytes(parts - k),
                                 lane_index() * head.width);
    return top_bits(fields.peek(), head.width) + head.least;
  };
  Lanes before = 0U;
  Lanes all = 0U;
  WL_UNROLL_ON_GPU
  for (u32 k = 0; k < lossless::kMostParts; ++k) {
    const Lanes lengths = k < parts ? lengths_of(k) : 0U;
    before = before + (k < index ? lengths : 0U);
    all = all + lengths;
  }
  const Lanes own = lengths_of(index);
  if (head.chunk_bytes(parts, sum_across(all)) != length) return false;
  const Lanes ends = running_sum(own) + (sum_across(before) + 8 * lossless::kBitstreamsAt);
  BitstreamReader bitstreams(words, ends - own);
  read(bitstreams, own);
  return !any(bitstreams.position() != ends);
}

}  // namespace widelane::WL_LEVEL
