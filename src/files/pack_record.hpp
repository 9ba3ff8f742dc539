// The records that a pack is made of. docs/pack-format.md has their layout.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace widelane::files {

inline constexpr std::string_view kPackMagic = "\x89WLPACK\n";
inline constexpr std::uint32_t kPackVersion = 1;
inline constexpr std::size_t kPreambleBytes = kPackMagic.size() + 4;
inline constexpr std::size_t kHeadBytes = 26;
inline constexpr std::size_t kMaxPayloadBytes = std::size_t{33} << 20;
/// In a start record, for an opaque dtype that was not given.
inline constexpr std::uint8_t kNoDType = 255;

enum class RecordType : std::uint8_t {
  kStart = 0,
  kMember = 1,
  kEnd = 2,
  // These restore a member's bytes.
  kStored = 3,
  kDeflated = 4,
  kFrame = 5,
};

// Flags of a kMember record.
inline constexpr std::uint8_t kZipDeflated = 1;
inline constexpr std::uint8_t kZipUtf8Name = 2;
// Flags of a kFrame record.
inline constexpr std::uint8_t kLossy = 1;
inline constexpr std::uint8_t kBigEndian = 2;
inline constexpr std::uint8_t kFortranOrder = 4;

struct RecordHead {
  RecordType type = RecordType::kEnd;
  std::uint8_t flags = 0;
  std::size_t payload_bytes = 0;
  std::size_t content_bytes = 0;
  std::uint64_t payload_checksum = 0;

  [[nodiscard]] bool has_content() const { return type >= RecordType::kStored; }
};

/// Each head's checksum is seeded with the one before it, so it holds only in its own place in its
/// own pack. Heads can be followed and trusted without reading any payload.
class HeadChain {
 public:
  HeadChain();

  /// The bytes of the next head.
  std::string seal(const RecordHead& head);
  /// The next head. Throws a FormatError if it is damaged, misplaced, or breaks a rule.
  RecordHead open(std::string_view bytes);

 private:
  std::uint64_t extend(std::span<const std::byte> fields);

  std::uint64_t last_;
};

/// What one record with content restores, and what it takes in the pack, its head included.
struct Extent {
  std::uint32_t content_bytes = 0;
  std::uint32_t packed_bytes = 0;
  bool lossy = false;
};

Extent extent_of(const RecordHead& head);

/// The magic and the version.
std::string pack_preamble();

}  // namespace widelane::files
