// The constants of the zip format (PKWARE's APPNOTE) that npz files use.
//
// Zip is read and written here, over zlib, because the minizip 1.1 of Debian 12 misreads zip64
// sizes and cannot open an empty archive.
#pragma once

#include <cstddef>
#include <cstdint>

namespace widelane::files::zip {

inline constexpr std::uint32_t kLocalSignature = 0x04034B50;
inline constexpr std::uint32_t kDescriptorSignature = 0x08074B50;
inline constexpr std::uint32_t kEntrySignature = 0x02014B50;
inline constexpr std::uint32_t kEnd64Signature = 0x06064B50;
inline constexpr std::uint32_t kLocatorSignature = 0x07064B50;
inline constexpr std::uint32_t kEndSignature = 0x06054B50;

/// The sizes of the records' fixed parts, without names, extra fields and comments.
inline constexpr std::size_t kLocalBytes = 30;
inline constexpr std::size_t kEntryBytes = 46;
inline constexpr std::size_t kEnd64Bytes = 56;
inline constexpr std::size_t kLocatorBytes = 20;
inline constexpr std::size_t kEndBytes = 22;

inline constexpr std::uint16_t kEncrypted = 1U << 0;
inline constexpr std::uint16_t kHasDescriptor = 1U << 3;
inline constexpr std::uint16_t kUtf8Name = 1U << 11;

inline constexpr std::uint16_t kStored = 0;
inline constexpr std::uint16_t kDeflated = 8;

/// A field with all bits set has its real value in a zip64 record.
inline constexpr std::uint64_t kWide16 = 0xFFFF;
inline constexpr std::uint64_t kWide32 = 0xFFFFFFFF;
inline constexpr std::uint16_t kZip64Extra = 1;

}  // namespace widelane::files::zip
