#include "store/journal.hpp"

#include <fcntl.h>

#include "format/checksum.hpp"

namespace widelane::storage {
namespace {

using Kind = Record::Kind;
static_assert(sizeof(Record) == 64);

constexpr u16 kVersion = 1;
constexpr std::size_t kBatch = 4096;

u32 checksum_of(const Record& record) {
  const u64 sum = checksum(std::as_bytes(std::span(&record, 1)).subspan(sizeof record.checksum));
  return static_cast<u32>(sum ^ sum >> 32);
}

void write(Folder& folder, const Descriptor& file, u64 offset, std::span<Record> records) {
  for (Record& record : records) record.checksum = checksum_of(record);
  folder.write(file, offset, std::as_bytes(records));
}

}  // namespace

void Journal::catch_up() {
  const auto found = folder_.status("index");
  if (!found || !file_ || found->st_ino != inode_ || static_cast<u64>(found->st_size) < done_) {
    index_.reset();
    done_ = 0;
    file_ = folder_.open("index", O_RDWR);
    if (file_) inode_ = folder_.status(file_).st_ino;
  }
  // Uncommitted records are read afresh, since they may have been rolled back and overwritten.
  unfinished_.clear();
  is_damaged_ = !file_;
  const u64 size = file_ ? folder_.status(file_).st_size : 0;
  std::vector<Record> batch;
  for (u64 offset = done_; !is_damaged_ && offset + sizeof(Record) <= size;) {
    batch.resize(std::min<u64>(kBatch, (size - offset) / sizeof(Record)));
    batch.resize(folder_.read(file_, offset, std::as_writable_bytes(std::span(batch))) /
                 sizeof(Record));
    if (batch.empty()) break;
    for (const Record& record : batch) {
      is_damaged_ = record.checksum != checksum_of(record) ||
                    (offset == 0) != (record.kind == Kind::kStart) ||
                    (record.kind != Kind::kCapacity && record.bytes > 2 * kMostChunkBytes);
      if (is_damaged_) break;
      if (record.kind == Kind::kStart && record.version != kVersion) {
        throw FormatError(folder_.path().string() +
                          " is of a later version than this Widelane reads");
      }
      offset += sizeof(Record);
      unfinished_.push_back(record);
      if (record.kind != Kind::kDone) continue;
      for (const Record& change : unfinished_) apply(change);
      unfinished_.clear();
      done_ = offset;
    }
  }
  is_damaged_ = is_damaged_ || done_ == 0;
}

void Journal::apply(const Record& record) {
  const bool is_reuse = record.is_reuse != 0;
  if (record.kind == Kind::kCapacity) index_.set_capacity(record.bytes);
  if (record.id == Id{}) return;
  if (record.kind == Kind::kAdd)
    index_.add(record.id, record.parent, record.owner, record.bytes, is_reuse);
  if (record.kind == Kind::kTouch) index_.touch(record.id, is_reuse);
  if (record.kind == Kind::kErase) index_.erase(record.id);
  if (record.kind == Kind::kKeep)
    index_.restore({record.id, record.owner, record.bytes, is_reuse, record.parent.low});
}

bool Journal::is_long() const {
  return done_ / sizeof(Record) > index_.size() * 3 / 2 + 4 * kBatch;
}

void Journal::append(std::vector<Record> records) {
  write(folder_, file_, done_ + unfinished_.size() * sizeof(Record), records);
  catch_up();
}

void Journal::abandon() {
  folder_.truncate(file_, done_);
  unfinished_.clear();
}

void Journal::replace(const Index& index) {
  const Descriptor file = folder_.open("index.new", O_WRONLY | O_CREAT | O_TRUNC);
  std::vector<Record> batch{{.kind = Kind::kStart, .version = kVersion},
                            {.kind = Kind::kCapacity, .bytes = index.capacity()}};
  u64 offset = 0;
  const auto finish_batch = [&] {
    batch.emplace_back();
    write(folder_, file, offset, batch);
    offset += batch.size() * sizeof(Record);
    batch.clear();
  };
  try {
    index.for_each([&](const Index::Item& item) {
      batch.push_back({0,
                       Kind::kKeep,
                       static_cast<u8>(item.is_reused),
                       0,
                       item.bytes,
                       item.id,
                       item.owner,
                       {item.time, 0}});
      if (batch.size() == kBatch) finish_batch();
    });
    finish_batch();
    folder_.sync(file);
    folder_.rename("index.new", "index");
  } catch (const Error&) {
    folder_.remove("index.new");
    throw;
  }
  catch_up();
}

}  // namespace widelane::storage
