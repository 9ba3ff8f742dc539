// The names of chunks: a SHA-256 chain over a prefix. docs/store-format.md defines it.
#pragma once

#include <array>
#include <compare>
#include <optional>
#include <string>
#include <vector>

#include "core/portable.hpp"
#include "widelane/store.hpp"

namespace widelane::storage {

using Digest = std::array<u8, 32>;

/// A digest's first half, by which tiers know a chunk. Zero is the parent of a first chunk.
struct Id {
  u64 low = 0;
  u64 high = 0;

  /// The second half of every note's id: "WLN-NOTE".
  static constexpr u64 kNote = 0x45544F4E2D4E4C57;

  static Id of(const Digest& digest) { return load<Id>(digest.data()); }
  [[nodiscard]] bool is_note() const { return high == kNote; }
  auto operator<=>(const Id&) const = default;
};

/// Tags of a model and a tenant, by which chunks are listed and cleared.
struct Owner {
  u64 model = 0;
  u64 tenant = 0;

  auto operator<=>(const Owner&) const = default;
};

u64 model_tag(std::string_view model);
u64 tenant_tag(std::string_view tenant);

/// Of the value's bytes, in their order in memory.
template <class T>
std::string to_hex(const T& value) {
  std::string text;
  for (const std::byte byte : std::as_bytes(std::span(&value, 1))) {
    for (const int shift : {4, 0})
      text += "0123456789abcdef"[std::to_integer<int>(byte) >> shift & 15];
  }
  return text;
}

template <class T>
std::optional<T> from_hex(std::string_view text) {
  std::array<u8, sizeof(T)> bytes{};
  if (text.size() != 2 * sizeof(T)) return {};
  for (std::size_t i = 0; i < text.size(); ++i) {
    const std::size_t digit = std::string_view("0123456789abcdef").find(text[i]);
    if (digit == std::string_view::npos) return {};
    bytes[i / 2] = bytes[i / 2] << 4 | digit;
  }
  return load<T>(bytes.data());
}

struct Label {
  Digest digest{};
  Id parent{};
  Owner owner{};

  [[nodiscard]] Id id() const { return Id::of(digest); }
  bool operator==(const Label&) const = default;
};

/// A chunk's place in a prefix.
struct ChunkKey {
  Label label;
  TokenRange range;
  bool has_state = false;

  /// Whether it can only be the last chunk of a prefix.
  [[nodiscard]] bool is_ending(std::int64_t chunk_tokens) const {
    return has_state || range.size() < chunk_tokens;
  }
};

class Chain {
 public:
  /// Refuses tokens, positions and media that are out of range.
  Chain(const Prefix& prefix, const StoreOptions& options);

  /// The chunks that are full, and have no state.
  [[nodiscard]] const std::vector<ChunkKey>& full() const { return full_; }
  /// What could end a saved prefix after the first `chunks` full ones, up to token `most`. The
  /// shortest comes first.
  [[nodiscard]] std::vector<ChunkKey> endings(std::size_t chunks, std::int64_t most) const;
  /// The chunks in which this very prefix is saved.
  [[nodiscard]] std::vector<ChunkKey> whole() const;
  /// The label of this very prefix's note.
  [[nodiscard]] Label note() const;

 private:
  class Hash;
  [[nodiscard]] Hash after(std::size_t chunks) const;
  void add(Hash& hash, TokenRange range) const;
  [[nodiscard]] ChunkKey make_key(std::size_t chunks, const Digest& digest, std::int64_t last,
                                  bool has_state) const;

  std::int64_t size_;
  std::int64_t step_;
  bool has_state_;
  Owner owner_;
  Digest root_{};
  std::vector<u32> tokens_;
  /// What goes before a token in the hash, by rising token.
  std::vector<std::pair<std::int64_t, std::string>> marks_;
  std::vector<ChunkKey> full_;
};

}  // namespace widelane::storage
