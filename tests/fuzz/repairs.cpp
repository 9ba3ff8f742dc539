#include "repairs.hpp"

#include <algorithm>

#include "files/fields.hpp"
#include "files/pack_record.hpp"
#include "format/checksum.hpp"
#include "format/layout.hpp"
#include "store/journal.hpp"

namespace widelane::fuzzing {
namespace {

/// Both kinds of frame have an index after their header, which ends where the first chunk starts.
/// The header's fields say where that is, but here they are not to be trusted.
void repair_indexed(Mutant frame, u64 header_bytes) {
  if (header_bytes < sizeof(u64) || header_bytes > frame.size()) return;
  repair_end(frame.first(header_bytes));
  const auto seed = load<u64>(&frame[header_bytes - sizeof(u64)]);
  std::vector<u64> ends;
  u64 start = header_bytes;
  while (start + sizeof(IndexEntry) <= frame.size()) {
    const u64 end = load<IndexEntry>(&frame[start]).end;
    if (end > frame.size() || end < (ends.empty() ? start : ends.back())) break;
    ends.push_back(end);
    start += sizeof(IndexEntry);
    if (end == frame.size()) break;
  }
  for (u64 i = 0; i < ends.size() && ends[i] >= start; start = ends[i++]) {
    store(&frame[header_bytes + i * sizeof(IndexEntry)],
          IndexEntry{ends[i], checksum(frame.subspan(start, ends[i] - start), seed, i)});
  }
}

}  // namespace

void repair_end(Mutant file) {
  if (file.size() < sizeof(u64)) return;
  store(file.last(sizeof(u64)).data(), checksum(file.first(file.size() - sizeof(u64))));
}

void repair_frame(Mutant frame) {
  constexpr std::size_t kQuadsAt = 5;
  if (frame.size() > kQuadsAt) repair_indexed(frame, load<u8>(&frame[kQuadsAt]) * sizeof(Quad));
}

void repair_kv_frame(Mutant frame) {
  if (frame.size() < 32) return;
  const auto count_at = [&](std::size_t at) { return u64{load<u32>(&frame[at])}; };
  repair_indexed(frame, pad16<u64>(40 + 4 * count_at(20) + 8 * (count_at(24) + count_at(28))));
}

void repair_pack(Mutant pack) {
  using namespace files;
  if (pack.size() < kPreambleBytes) return;
  HeadChain chain(load<u32>(&pack[kPackMagic.size()]));
  for (std::size_t at = kPreambleBytes; at + kHeadBytes <= pack.size();) {
    RecordHead head{load<RecordType>(&pack[at]), load<u8>(&pack[at + 1]), load<u32>(&pack[at + 2]),
                    load<u32>(&pack[at + 6])};
    const Mutant rest = pack.subspan(at + kHeadBytes);
    const Mutant payload = rest.first(std::min(rest.size(), head.payload_bytes));
    if (head.type == RecordType::kFrame) repair_frame(payload);
    head.payload_checksum = checksum(payload);
    std::ranges::copy(bytes_of(chain.seal(head)), &pack[at]);
    at += kHeadBytes + payload.size();
  }
}

void repair_chunk(Mutant chunk) {
  constexpr u64 kRowsAt = 80, kSummedBytes = 128 << 10;
  if (chunk.size() < kRowsAt) return;
  const u64 frames = load<u32>(&chunk[8]);
  const u64 length = ceil_div<u64>(kRowsAt + 16 * frames + load<u16>(&chunk[6]) + 8, 256) * 256;
  if (length > chunk.size()) return;
  const u64 seed = checksum(chunk.first(length - 8));
  u64 sum = seed, position = 0;
  Mutant rest = chunk.subspan(length);
  for (u64 i = 0; i < frames; ++i) {
    Mutant frame = rest.first(std::min(rest.size(), load<u64>(&chunk[kRowsAt + 16 * i])));
    rest = rest.subspan(frame.size());
    load<u64>(&chunk[kRowsAt + 16 * i + 8]) != 0 ? repair_kv_frame(frame) : repair_frame(frame);
    while (!frame.empty()) {
      const u64 count = std::min(frame.size(), kSummedBytes);
      sum += checksum(frame.first(count), seed, position++);
      frame = frame.subspan(count);
    }
  }
  store(&chunk[length - 8], sum);
}

void repair_journal(Mutant journal) {
  constexpr std::size_t kRecord = sizeof(storage::Record);
  for (; journal.size() >= kRecord; journal = journal.subspan(kRecord)) {
    const u64 sum = checksum(journal.subspan(sizeof(u32), kRecord - sizeof(u32)));
    store(journal.data(), static_cast<u32>(sum ^ sum >> 32));
  }
}

}  // namespace widelane::fuzzing
