// The last steps of a block that encodes a tile in prefix codes: its warps' bitstreams become a
// chunk in shared memory, and that chunk is appended to its frame.
#pragma once

#include "codec/lossless/bitstreams.hpp"
#include "codec/lossless/lookback.cuh"

namespace widelane {

/// Returns the epoch for the encoder that is launched next on the stream.
Epoch begin_lookback(const Jobs& jobs, Stream stream);

}  // namespace widelane

namespace widelane::warp {

struct BitOffsets {
  u32 before;  ///< The total length of the bitstreams before this thread's.
  u32 all;
};

/// It lies in shared memory, which frees registers for the bitstreams. All the block's threads call
/// each method. `bits` is the length of the thread's bitstream, and `index` that of its part.
struct Concatenation {
  lossless::FloatHead head;
  u32 model[kLanes];  ///< The 128 bytes that follow the head.
  u32 bitstream_bits, length;
  u32 part_bits[lossless::kMostParts], part_shortest[lossless::kMostParts],
      part_longest[lossless::kMostParts];

  /// Also sets the fields of `chosen` that say how the lengths are stored. It is a barrier.
  WL_DEVICE BitOffsets locate(u32 bits, u32 index, u32 parts, lossless::FloatHead& chosen) {
    const u32 end = running_sum(bits);
    const u32 shortest = __reduce_min_sync(kAllLanes, bits);
    const u32 longest = max_across(bits);
    if (lane_index() == kLanes - 1) {
      part_bits[index] = end;
      part_shortest[index] = shortest;
      part_longest[index] = longest;
    }
    __syncthreads();
    const u32 part = lesser(lane_index(), parts - 1);
    chosen.span_lengths(__reduce_min_sync(kAllLanes, part_shortest[part]),
                        max_across(part_longest[part]));
    const u32 total = lane_index() < parts ? part_bits[part] : 0;
    return {sum_across(lane_index() < index ? total : 0) + end - bits, sum_across(total)};
  }

  WL_DEVICE void describe(const lossless::FloatHead& chosen, u32 all_bits, u32 bytes) {
    if (threadIdx.x != 0) return;
    head = chosen;
    bitstream_bits = all_bits;
    length = bytes;
  }

  /// Concatenates the bitstreams into the chunk. The chunk overwrites them, so each thread first
  /// loads its bitstream into registers. A thread stores every word whose last bit belongs to its
  /// bitstream, and then ORs its remaining bits into the next word atomically.
  template <class CountParts>
  WL_DEVICE void join(Quad* chunk, const BitstreamWriter& bitstreams, u32 bits, u32 before,
                      u32 index, CountParts count_parts) const {
    constexpr u32 kStep = 8;
    const u32 shift = before % 32;
    const u32 whole = (shift + bits) / 32;
    const u32 most = max_across(whole);
    const auto word_or_zeros = [&](u32 k) {
      return k < ceil_div(bits, 32U) ? bitstreams.word(k) : 0;
    };
    const u32 rest = __funnelshift_r(word_or_zeros(whole), word_or_zeros(whole - 1), shift);
    u32 words[BitstreamWriter::kMostWords];
    WL_UNROLL
    for (u32 first = 0; first < BitstreamWriter::kMostWords; first += kStep) {
      if (first >= most) break;
      WL_UNROLL
      for (u32 k = first; k < first + kStep; ++k) words[k] = bitstreams.word(k);
    }
    __syncthreads();

    u32* const all = reinterpret_cast<u32*>(chunk);
    u32* const own = all + lossless::kBitstreamsAt / 4 + before / 32;
    WL_UNROLL
    for (u32 first = 0; first < BitstreamWriter::kMostWords; first += kStep) {
      if (first >= most) break;
      WL_UNROLL
      for (u32 k = first; k < first + kStep; ++k) {
        const u32 word = __funnelshift_r(words[k], k == 0 ? 0 : words[k - 1], shift);
        if (k < whole) own[k] = word;
      }
    }
    const u32 bytes = length;
    const lossless::FloatHead chosen = head;
    const u32 zeroed = lossless::kBitstreamsAt / 4 + bitstream_bits / 32 + threadIdx.x;
    if (zeroed < bytes / 4) all[zeroed] = 0;
    if (index == 0) all[lossless::kShapesAt / 4 + lane_index()] = model[lane_index()];
    if (threadIdx.x == 0) store(chunk, chosen);
    __syncthreads();

    const auto add = [](u32* to, u32 word) {
      if (word != 0) atomicOr(to, word);
    };
    add(own + whole, rest);
    const u32 parts = count_parts();
    if (index >= parts) return;
    const u32 place = 8 * (bytes - chosen.lengths_bytes(parts)) + threadIdx.x * chosen.width;
    const u32 field = __funnelshift_r(0, bits - chosen.least, chosen.width);
    add(all + place / 32, field >> place % 32);
    add(all + place / 32 + 1, __funnelshift_r(0, field, place));
  }
};

/// Copies the block's chunk to the offset that the look-back gives it, and ends the block.
WL_DEVICE void append_chunk(const Job& job, Epoch epoch, const Quad* staged, u32 length) {
  const u32 i = blockIdx.x - job.ahead;
  const DecoupledLookback lookback(job, epoch);
  const u64 offset = lookback.find(i, length);
  if (offset < DecoupledLookback::kNoOffset) {
    const Chunk chunk = job.chunk_at(offset, length);
    const u64 sum = copy_summing(chunk.bytes, reinterpret_cast<const std::byte*>(staged), length);
    if (threadIdx.x == 0) {
      publish_chunk(job, i, chunk, job.seal(sum, i, length));
      lookback.confirm_end(i);
    }
  } else if (threadIdx.x == 0) {
    lookback.abandon(i);
  }
  signal_host(job, true);
}

}  // namespace widelane::warp
