// A job is the unit of work of the chunk coders: a run of consecutive chunks of one frame, to
// encode or decode. It may be the whole frame, or a segment on its way over a link.
#pragma once

#include <cstddef>
#include <span>

#include "format/checksum.hpp"
#include "format/layout.hpp"
#include "widelane/batch.hpp"

namespace widelane {

struct Chunk {
  std::byte* bytes;
  u32 length;
  u64 end;  ///< The frame offset at which it ends, as the index records it.
};

/// A flag that the last block of a job raises. By polling it, the host learns that the job is done
/// some microseconds before the stream would say so. Only coders with a block for each chunk raise
/// it.
struct Signal {
  /// A device counter of finished blocks. It must be zero, and is zero again afterwards.
  u32* count;
  u32* done;  ///< The flag, in pinned host memory. It is set to 1.
};

/// Every pointer must be addressable by the device that runs the job. Both directions read
/// `layout`, `first`, `count`, `begin`, `overflow` and `room`. They use the other fields as
/// follows:
///
///   Field     Encoding                        Decoding
///   tensor    is read                         is written
///   header    is written, if not null         is verified, if not null
///   index     is written                      is read
///   chunks    are written                     are read
///   limit     unused                          bounds every read of the chunks
///   scratch   scratch_bytes(), on a GPU only  unused
///   end       is written, if not null         unused
///   status    is set if it gives up, or null  is written on failure only, and must not be null
///   signal    optional, on a GPU only         optional, on a GPU only
///
/// run_on_cpu() and run_on_gpu() set `ahead` themselves.
struct Job {
  Layout layout;
  std::byte* tensor;  ///< The whole tensor, dense and with its channel axis last.
  std::byte* header;  ///< The frame's header, or null to leave it out.
  std::byte* index;   ///< The index entry of chunk `first`.
  /// The bytes of chunk `first`. If this points into the tensor, raw only computes checksums.
  std::byte* chunks;
  u64 begin;  ///< The frame offset of chunk `first`, as the index counts it.
  u64 limit;  ///< The frame offset past which nothing may be read.
  /// If not null, this replaces `chunks` as the base address of every chunk that ends more than
  /// `room` bytes after `chunks`.
  std::byte* overflow;
  u64 room;
  std::byte* scratch;
  /// If not null, receives the frame offset at which the last chunk ends, or -1 if a GPU encoder
  /// gave up (see lossless/lookback.cuh).
  std::int64_t* end;
  Status* status;
  Signal signal;
  u32 first;
  u32 count;
  u32 ahead;  ///< The number of chunks in earlier jobs of the same launch.
  /// For decoding a frame whose header the host has not seen, where the format's versions differ.
  /// There is a job for each version, and all but the frame's own do nothing.
  bool is_one_version;

  /// The job for a whole frame that lies at `frame`.
  static Job whole(const Layout& layout, void* tensor, const std::byte* frame, u64 frame_bytes);

  /// In these methods and the functions below, `i` counts from chunk `first`.
  [[nodiscard]] WL_INLINE std::byte* entry(u32 i) const { return index + i * sizeof(IndexEntry); }
  [[nodiscard]] WL_INLINE Tile tile(u32 i) const { return layout.tiling.tile(first + i); }
  [[nodiscard]] WL_INLINE std::byte* numbers_of(const Tile& tile) const {
    return tensor + tile.first * layout.number_bytes;
  }
  [[nodiscard]] WL_INLINE std::byte* raw_bytes(u32 i) const {
    return tensor + u64{first + i} * kRawChunkBytes;
  }
  [[nodiscard]] WL_INLINE Chunk chunk_at(u64 offset, u32 length) const {
    std::byte* base = overflow != nullptr && offset + length > room ? overflow : chunks;
    return {base + offset, length, begin + offset + length};
  }
  [[nodiscard]] WL_INLINE u64 seal(u64 sum, u32 i, u32 length) const {
    return seal_checksum(sum, length, layout.header.checksum, first + i);
  }
};

/// Locates chunk `i` of a coder that knows its size, whose chunks are evenly spaced.
WL_INLINE Chunk spaced_chunk(const Job& job, u32 i) {
  return job.chunk_at(u64{i} * job.layout.chunk_bytes,
                      static_cast<u32>(job.layout.max_bytes(job.first + i, 1)));
}

/// Writes the index entry of a finished chunk. The job's first chunk also writes the header, and
/// its last writes Job::end.
WL_INLINE void publish_chunk(const Job& job, u32 i, const Chunk& chunk, u64 checksum) {
  store(job.entry(i), IndexEntry{chunk.end, checksum});
  if (i == 0 && job.header != nullptr) {
    for (u32 quad = 0; quad * sizeof(Quad) < job.layout.header.bytes; ++quad) {
      store(job.header + quad * sizeof(Quad), job.layout.header.quads[quad]);
    }
  }
  if (i + 1 == job.count && job.end != nullptr)
    store(job.end, static_cast<std::int64_t>(chunk.end));
}

/// Locates chunk `i` of an untrusted frame. Returns false if the index gives it an impossible
/// position or length.
WL_INLINE bool locate_chunk(const Job& job, u32 i, Chunk& chunk) {
  if (job.limit < job.begin) return false;
  if (job.layout.knows_size()) {
    chunk = spaced_chunk(job, i);
    return chunk.end <= job.limit;
  }
  const u64 start = i == 0 ? job.begin : load<u64>(job.entry(i - 1));
  const u64 end = load<u64>(job.entry(i));
  if (start < job.begin || end < start || end > job.limit || (start | end) % sizeof(Quad) != 0 ||
      end - start > job.layout.chunk_bytes) {
    return false;
  }
  chunk = job.chunk_at(start - job.begin, static_cast<u32>(end - start));
  return true;
}

WL_INLINE bool header_matches(const Job& job) {
  if (job.header == nullptr || job.limit < job.layout.header.bytes) return true;
  u32 differences = 0;
  for (u32 quad = 0; quad * sizeof(Quad) < job.layout.header.bytes; ++quad) {
    const auto found = load<Quad>(job.header + quad * sizeof(Quad));
    const Quad& wanted = job.layout.header.quads[quad];
    differences |=
        (found.x ^ wanted.x) | (found.y ^ wanted.y) | (found.z ^ wanted.z) | (found.w ^ wanted.w);
  }
  return differences == 0;
}

/// Whether the frame is left to another job: see Job::is_one_version. One whose version is unknown
/// or missing goes to the newest job, which reports it.
WL_INLINE bool is_left_to_other_version(const Job& job) {
  if (!job.is_one_version) return false;
  const bool is_version_1 = job.limit > kVersionAt && load<u8>(job.header + kVersionAt) == 1;
  return is_version_1 != (job.layout.coder == Coder::kPlanes);
}

/// Checks a located chunk against its index entry. For the job's first chunk it checks the header
/// too.
WL_INLINE Status verify_chunk(const Job& job, u32 i, const Chunk& chunk, const IndexEntry& entry,
                              u64 checksum) {
  if (i == 0 && !header_matches(job)) return Status::kWrongHeader;
  if (entry.end != chunk.end) return Status::kBadIndex;
  return entry.checksum == checksum ? Status::kOk : Status::kBadChecksum;
}

/// Sets the job's status, and fills the chunk's part of the tensor with NaN. `workers` threads call
/// it together, each with its own `worker` index.
WL_INLINE void fail_chunk(const Job& job, u32 i, Status status, u32 worker, u32 workers) {
  const u32 size = job.layout.number_bytes;
  if (worker == 0) store(job.status, header_matches(job) ? status : Status::kWrongHeader);
  const auto fill = [&](std::byte* bytes, u32 length) {
    for (u32 at = worker; at < length; at += workers) {
      bytes[at] = static_cast<std::byte>(job.layout.nan >> (at % size * 8));
    }
  };
  switch (job.layout.coder) {
    case Coder::kRaw:
      return fill(job.raw_bytes(i), spaced_chunk(job, i).length);
    case Coder::kFixed:
    case Coder::kFloats:
    case Coder::kFloat8:
    case Coder::kPlanes: {
      const Tile tile = job.tile(i);
      for (u32 row = 0; row < tile.rows; ++row) {
        fill(job.numbers_of(tile) + row * tile.stride * size, tile.columns_in(row) * size);
      }
      return;
    }
    case Coder::kPanels: {
      const Paneling& cut = job.layout.paneling;
      for (u32 k = 0; k < cut.panels_in(job.first + i); ++k) {
        const Panel panel = cut.panel(job.first + i, k);
        for (u32 at = worker; at < panel.numbers(); at += workers) {
          std::byte* number = job.tensor + cut.index_of(panel, at) * size;
          for (u32 byte = 0; byte < size; ++byte)
            number[byte] = static_cast<std::byte>(job.layout.nan >> (byte * 8));
        }
      }
      return;
    }
    case Coder::kClips:  // No job has clips.
      return;
  }
}

/// The view with a settled codec's channel axis moved last. The coders work on its dense form.
TensorView as_coded(const TensorView& view, const Codec& codec);

enum class Direction : u8 { kEncode, kDecode };

/// Device memory that encoding `count` chunks needs at Job::scratch, aligned to 16 bytes.
u64 scratch_bytes(const Layout& layout, u32 count);

/// Runs the jobs, which may have any mix of dtypes and of codecs other than video. It may reorder
/// them, and sets their `ahead`.
void run_on_cpu(std::span<Job> jobs, Direction direction);
/// The same on the current GPU, where the kernels are only queued. More than one job need `table`,
/// which is device memory for a copy of them all.
void run_on_gpu(std::span<Job> jobs, Direction direction, Job* table, Stream stream);
inline void run_on_gpu(Job job, Direction direction, Stream stream) {
  run_on_gpu({&job, 1}, direction, nullptr, stream);
}

}  // namespace widelane
