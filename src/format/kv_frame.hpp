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

/// The newest version.
inline constexpr u8 kKvFrameVersion = 2;
/// The most coefficients in a chunk that rANS codes.
inline constexpr u32 kMaxChunkCoefficients = 1 << 16;
inline constexpr u32 kVideoChunkTokens = 2048;

/// How the coefficients of a frame are coded.
enum class KvCoder : u8 { kRans, kVideo };

struct KvHeader {
  struct Group {
    u32 index;         ///< The group's index in the profile.
    u16 rank;          ///< The number of components that are coded.
    u16 chunk_tokens;  ///< The tokens in each of its chunks but the last.
  };

  DType dtype = DType::kBFloat16;
  u64 profile = 0;
  float step = 0;
  KvCoder coder = KvCoder::kRans;
  u8 version = kKvFrameVersion;
  std::vector<Group> groups{};
  std::vector<u32> ids{};
  std::vector<u32> positions{};

  [[nodiscard]] u32 tokens() const { return static_cast<u32>(ids.size()); }
  /// The index of each group's first chunk, followed by the index of the chunk of outliers.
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
  [[nodiscard]] u32 outlier_chunk() const { return first_chunks.back(); }
  [[nodiscard]] u64 entry_at(u32 chunk) const {
    return header_bytes + u64{chunk} * sizeof(IndexEntry);
  }
  [[nodiscard]] u64 index_end() const { return entry_at(outlier_chunk() + 1); }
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

}  // namespace widelane
