// Decodes one rANS chunk with one warp. The words are checksummed as they are read, so the checksum
// needs no second pass.
#pragma once

#include "codec/launch.cuh"
#include "codec/lossless/tile_coder.hpp"

namespace widelane::warp {

WL_DEVICE u64 sum_quads(const Chunk& chunk, u32 first, u32 end) {
  u64 sum = 0;
#pragma unroll 4
  for (u32 place = first + lane_index(); place < end; place += kLanes) {
    sum += checksum_term(load<Quad>(chunk.bytes + place * sizeof(Quad)), place);
  }
  return sum;
}

/// Like locate_chunk(), with a result that the compiler can see is warp-uniform.
WL_DEVICE bool locate_together(const Job& job, u32 i, Chunk& chunk) {
  if (!any(locate_chunk(job, i, chunk))) return false;
  chunk.length = lane_value(chunk.length, 0);
  chunk.bytes =
      reinterpret_cast<std::byte*>(__shfl_sync(kAllLanes, reinterpret_cast<u64>(chunk.bytes), 0));
  assume_global(chunk.bytes);
  return true;
}

template <class Rows, class Decoder>
WL_DEVICE Status decode_chunk(const Job& job, u32 i, const Rows& rows, const Decoder& decoder,
                              Quad* ring) {
  Chunk chunk{};
  if (!locate_together(job, i, chunk)) return Status::kBadIndex;
  WordReader words(ring);
  const bool sound = decode_tile(chunk, decoder, words, rows);
  if (!sound) words = WordReader(ring);  // After a failure the reader's sum may be incomplete.
  const u64 sum = words.sum() + sum_quads(chunk, 0, words.first()) +
                  sum_quads(chunk, words.end(), chunk.length / sizeof(Quad));
  const Status status = verify_chunk(job, i, chunk, load<IndexEntry>(job.entry(i)),
                                     job.seal(sum_over_warp(sum), i, chunk.length));
  return status == Status::kOk && !sound ? Status::kBadChunk : status;
}

template <class Rows, class Decoder>
WL_DEVICE void decode_or_fail(const Job& job, u32 i, const Rows& rows, const Decoder& decoder,
                              Quad* ring) {
  const Status status = decode_chunk(job, i, rows, decoder, ring);
  if (status == Status::kOk) return;
  sync_lanes();
  fail_chunk(job, i, status, lane_index(), kLanes);
}

}  // namespace widelane::warp
