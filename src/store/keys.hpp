// Chunk keys form a SHA-256 hash chain over a prefix, so a key identifies its chunk's tokens and
// all those before them. docs/store-format.md defines the chain.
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

/// The first half of a digest, by which tiers look up a chunk. A prefix's first chunk has the
/// parent zero.
struct Id {
  u64 low = 0;
  u64 high = 0;

  /// The second half of every note's id: "WLN-NOTE".
  static constexpr u64 kNote = 0x45544F4E2D4E4C57;

  static Id of(const Digest& digest) { return load<Id>(digest.data()); }
  [[nodiscard]] bool is_note() const { return high == kNote; }
  auto operator<=>(const Id&) const = default;
};

/// The hashes of a model and a tenant, by which chunks are listed and cleared.
struct Owner {
  u64 model = 0;
  u64 tenant = 0;

  auto operator<=>(const Owner&) const = default;
};

u64 model_tag(std::string_view model);
u64 tenant_tag(std::string_view tenant);

/// Formats the value's bytes in hex, in their order in memory.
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

/// The identity of a chunk, which is stored in its header.
struct Label {
  Digest digest{};
  Id parent{};
  Owner owner{};

  [[nodiscard]] Id id() const { return Id::of(digest); }
  bool operator==(const Label&) const = default;
};

/// A chunk's label, and the tokens of the prefix that it covers.
struct ChunkKey {
  Label label;
  TokenRange range;
  bool has_state = false;
  /// An ending is a chunk that is short or holds a state, so that it can only be the last of a
  /// prefix.
  bool is_ending = false;
};

/// Returns `tokens`, or throws if a chunk cannot have that many.
std::int64_t checked_chunk_tokens(std::int64_t tokens);

/// Computes the keys of one prefix.
class Chain {
 public:
  /// Throws if a token, a position or a medium is out of range.
  Chain(const Prefix& prefix, const StoreOptions& options);

  [[nodiscard]] std::int64_t chunk_tokens() const { return size_; }
  /// The keys of the prefix's chunks that have `chunk_tokens` tokens and no state.
  [[nodiscard]] const std::vector<ChunkKey>& full() const { return full_; }
  /// The key of every ending that a saved prefix could have after the first `chunks` full chunks,
  /// up to token `most`, from the shortest to the longest.
  [[nodiscard]] std::vector<ChunkKey> endings(std::size_t chunks, std::int64_t most) const;
  /// The keys under which exactly this prefix is saved.
  [[nodiscard]] std::vector<ChunkKey> whole() const;
  /// The label of the note for exactly this prefix.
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
  /// Bytes that are hashed just before a token, for a jump in positions or a medium. Sorted by the
  /// token's index.
  std::vector<std::pair<std::int64_t, std::string>> marks_;
  std::vector<ChunkKey> full_;
};

}  // namespace widelane::storage
