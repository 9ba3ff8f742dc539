// From a record of a pack to the bytes that it restores. Each step throws a FormatError if the
// record is not what its head says.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "files/input_file.hpp"
#include "files/pack_record.hpp"
#include "widelane/frame.hpp"

namespace widelane::files {

/// Fills `payload`, which has the head's payload size, and verifies its checksum.
void read_payload(const InputFile& pack, std::uint64_t head_offset, const RecordHead& head,
                  std::span<std::byte> payload);

/// The frame of a frame record. Its chunks are checked only when it is decoded.
Frame frame_in(const RecordHead& head, std::span<const std::byte> payload);

/// The content of a record, which is either its payload or is decoded into `buffer`.
std::span<const std::byte> content_of(const RecordHead& head, std::span<const std::byte> payload,
                                      std::vector<std::byte>& buffer);

}  // namespace widelane::files
