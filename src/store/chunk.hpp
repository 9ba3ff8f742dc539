// Some tokens' KV as tiers keep it: a header, and frames. docs/store-format.md has the layout.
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

  /// Pinned if it is bound for a GPU, and the pinned pool can spare it.
  static Buffer of(u64 size, Device destination);
};

class Chunk {
 public:
  /// `state` counts the frames at the end that hold a prefix's state.
  Chunk(const Label& label, std::string model_name, PagedFrames frames, u32 state);

  /// Throws a FormatError unless the bytes are this chunk, whole.
  static std::shared_ptr<const Chunk> parse(const Buffer& buffer, Id id);
  /// The bytes that label_of() needs.
  static constexpr std::size_t kLabelBytes = 80;
  /// Unchecked but for its form.
  static std::optional<Label> label_of(Bytes start);

  [[nodiscard]] const Label& label() const { return label_; }
  [[nodiscard]] const std::string& model_name() const { return model_name_; }
  [[nodiscard]] const PagedFrames& frames() const { return frames_; }
  [[nodiscard]] u32 state() const { return state_; }
  [[nodiscard]] u64 size() const { return size_; }

  [[nodiscard]] bool is_pinned() const;
  /// The frames must be in host memory.
  [[nodiscard]] std::shared_ptr<const Chunk> pageable_copy() const;

  /// What is stored, in order. The frames must be in host memory.
  [[nodiscard]] std::vector<Bytes> pieces() const;
  /// Differs between two codings of the same tokens.
  [[nodiscard]] u64 checksum() const;

 private:
  [[nodiscard]] const std::vector<std::byte>& header() const;

  Label label_;
  std::string model_name_;
  PagedFrames frames_;
  u32 state_;
  u64 size_;
  /// It takes a pass over the frames, which a chunk that stays in memory never needs.
  mutable std::once_flag once_;
  mutable std::vector<std::byte> header_;
};

using ChunkPtr = std::shared_ptr<const Chunk>;

}  // namespace widelane::storage
