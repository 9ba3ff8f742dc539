// A chunk is the unit that tiers store: the KV of a run of tokens, as a header followed by frames.
// docs/store-format.md has the layout.
#pragma once

#include <memory>
#include <mutex>

#include "store/keys.hpp"

namespace widelane::storage {

inline constexpr u64 kMostChunkBytes = u64{16} << 30;

using Bytes = std::span<const std::byte>;

/// Host memory that a chunk is read into.
struct Buffer {
  std::span<std::byte> bytes;
  std::shared_ptr<const void> owner;

  /// Allocates pinned memory if `destination` is a GPU and the pinned pool can spare it, and
  /// pageable memory otherwise.
  static Buffer of(u64 size, Device destination);
};

class Chunk {
 public:
  /// The last `state` frames hold the prefix's state, such as a recurrent one, and not paged KV.
  Chunk(const Label& label, std::string model_name, PagedFrames frames, u32 state);

  /// Throws a FormatError unless the buffer holds exactly the chunk `id`, undamaged.
  static std::shared_ptr<const Chunk> parse(const Buffer& buffer, Id id);
  /// How many of a chunk's first bytes label_of() needs.
  static constexpr std::size_t kLabelBytes = 80;
  /// Reads the label from a chunk's first bytes. It checks the magic number, but not the checksum.
  static std::optional<Label> label_of(Bytes start);

  [[nodiscard]] const Label& label() const { return label_; }
  [[nodiscard]] const std::string& model_name() const { return model_name_; }
  [[nodiscard]] const PagedFrames& frames() const { return frames_; }
  [[nodiscard]] u32 state() const { return state_; }
  [[nodiscard]] u64 size() const { return size_; }

  [[nodiscard]] bool is_pinned() const;
  /// The frames must be in host memory.
  [[nodiscard]] std::shared_ptr<const Chunk> pageable_copy() const;

  /// The stored bytes as a gather list: the header, and then each frame. The frames must be in host
  /// memory.
  [[nodiscard]] std::vector<Bytes> pieces() const;
  /// Covers the coded bytes, so it differs between two encodings of the same tokens.
  [[nodiscard]] u64 checksum() const;

 private:
  [[nodiscard]] const std::vector<std::byte>& header() const;

  Label label_;
  std::string model_name_;
  PagedFrames frames_;
  u32 state_;
  u64 size_;
  /// The header is built on first use. Its checksum takes a pass over the frames, which a chunk
  /// that stays in memory never needs.
  mutable std::once_flag once_;
  mutable std::vector<std::byte> header_;
};

using ChunkPtr = std::shared_ptr<const Chunk>;

}  // namespace widelane::storage
