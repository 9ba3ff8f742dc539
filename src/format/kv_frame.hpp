// The frame of the `calibrated` codec, except for the contents of its chunks. docs/kv-formats.md
// describes it.
#pragma once

#include <vector>

#include "format/layout.hpp"
#include "format/profile.hpp"
#include "widelane/calibrated.hpp"

namespace widelane {

/// The most tokens in a frame. It is also the limit on positions, so that a float holds them
/// exactly.
inline constexpr u32 kMaxKvTokens = 1 << 24;

/// The largest power of two of tokens that keeps a chunk within 16,384 coefficients. One warp codes
/// a chunk serially, so longer chunks would leave most of a GPU idle.
WL_INLINE u32 tokens_in_chunk(u32 rank) {
  u32 tokens = 1;
  while (2 * tokens * rank <= 16384) tokens *= 2;
  return tokens;
}

/// How the coefficients of a frame are coded.
enum class KvCoder : u8 { kRans, kVideo };

WL_INLINE u32 tokens_in_chunk(u32 rank, KvCoder coder) {
  return coder == KvCoder::kVideo ? 2048 : tokens_in_chunk(rank);
}

struct KvHeader {
  struct Group {
    u32 index;  ///< The group's index in the profile.
    u32 rank;   ///< The number of components that are coded.
  };

  DType dtype = DType::kBFloat16;
  u64 profile = 0;
  float step = 0;
  KvCoder coder = KvCoder::kRans;
  std::vector<Group> groups{};
  std::vector<u32> ids{};
  std::vector<u32> positions{};

  [[nodiscard]] u32 tokens() const { return static_cast<u32>(ids.size()); }
  /// The index of each group's first chunk, followed by the index of the chunk of exact tokens.
  [[nodiscard]] std::vector<u32> first_chunks() const;
  /// Serialises the header. It ends in its checksum, which seeds the checksums of the chunks.
  [[nodiscard]] std::vector<std::byte> write() const;
};

/// Where the parts of a frame lie, given its header.
struct KvLayout {
  u64 header_bytes = 0;
  u64 seed = 0;
  std::vector<u32> first_chunks{};

  static KvLayout of(const KvHeader& header, std::span<const std::byte> written);
  [[nodiscard]] u32 exact_chunk() const { return first_chunks.back(); }
  [[nodiscard]] u64 entry_at(u32 chunk) const {
    return header_bytes + u64{chunk} * sizeof(IndexEntry);
  }
  [[nodiscard]] u64 index_end() const { return entry_at(exact_chunk() + 1); }
};

struct KvFrame::State {
  KvHeader header;
  KvLayout layout;
  std::span<const std::byte> bytes;
  std::shared_ptr<const void> owner;

  [[nodiscard]] IndexEntry entry(u32 chunk) const {
    return load<IndexEntry>(bytes.data() + layout.entry_at(chunk));
  }
  /// The offset at which a chunk starts.
  [[nodiscard]] u64 start_of(u32 chunk) const {
    return chunk == 0 ? layout.index_end() : entry(chunk - 1).end;
  }
  [[nodiscard]] std::span<const std::byte> chunk(u32 number) const {
    return bytes.subspan(start_of(number), entry(number).end - start_of(number));
  }
  [[nodiscard]] bool is_intact(u32 number) const;
};

/// The frame's last chunk, with the tokens that are stored exactly: a count, that many token
/// indices in rising order, and each group's rows for those tokens.
struct ExactTokens {
  std::vector<u32> tokens{};

  /// Verifies the chunk, whose rows are `row_bytes` long over all groups.
  static ExactTokens read(const KvFrame::State& frame, u64 row_bytes);
  [[nodiscard]] u64 rows_at() const { return pad16<u64>(sizeof(u32) * (1 + tokens.size())); }
  [[nodiscard]] u64 bytes(u64 row_bytes) const {
    return pad16<u64>(rows_at() + tokens.size() * row_bytes);
  }
  void write_list(std::byte* chunk) const;
  /// Completes a frame that lacks only the padding of this chunk, and the last entry of its index.
  void seal(std::span<std::byte> frame, const KvLayout& layout, u64 row_bytes) const;
};

}  // namespace widelane
