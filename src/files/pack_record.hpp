// The records that a pack is made of. docs/pack-format.md has their layout.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace widelane::files {

inline constexpr std::string_view kPackMagic = "\x89WLPACK\n";
/// The newest version. It differs from version 1 only in Container::kFolder.
inline constexpr std::uint32_t kPackVersion = 2;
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

/// A checksum chain over the records' heads. Each head's checksum is seeded with the previous one,
/// so it is valid only at its own position in its own pack. Heads can therefore be followed and
/// trusted without reading any payload.
class HeadChain {
 public:
  explicit HeadChain(std::uint32_t version);

  /// Serialises the next head, with its checksum.
  std::string seal(const RecordHead& head);
  /// Parses the next head. Throws a FormatError if it is damaged, misplaced, or breaks a rule.
  RecordHead open(std::string_view bytes);

 private:
  std::uint64_t extend(std::span<const std::byte> fields);

  std::uint64_t last_;
};

/// A record with content, and where it lies.
struct ContentRecord {
  RecordHead head;
  std::uint64_t head_offset = 0;
  /// The offset in its member at which its content ends.
  std::uint64_t content_end = 0;
};

/// Names a record for a message.
std::string record_at(std::uint64_t head_offset);

/// The bytes that one content record restores, and those that it takes in the pack with its head.
struct Extent {
  std::uint32_t content_bytes = 0;
  std::uint32_t packed_bytes = 0;
  bool lossy = false;
};

Extent extent_of(const RecordHead& head);

/// The magic and the version.
std::string pack_preamble(std::uint32_t version);

}  // namespace widelane::files
