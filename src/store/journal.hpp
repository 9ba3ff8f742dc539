// The disk tier's index is a write-ahead journal, which each process replays into an Index of its
// own. docs/store-format.md has the layout.
//
// A writer holds the folder's lock. It appends its records, changes the chunk files to match, and
// commits by appending kDone. Readers need no lock, and apply nothing after the last kDone.
#pragma once

#include "store/folder.hpp"
#include "store/index.hpp"

namespace widelane::storage {

struct Record {
  enum class Kind : u8 { kStart = 1, kDone, kCapacity, kAdd, kTouch, kErase, kKeep };

  u32 checksum = 0;
  Kind kind = Kind::kDone;
  u8 is_reuse = 0;
  u16 version = 0;
  u64 bytes = 0;
  Id id{};
  Owner owner{};
  /// A kKeep record has no parent, and stores the item's time in `low`.
  Id parent{};
};

/// Not thread-safe: the disk tier guards it with a mutex.
class Journal {
 public:
  explicit Journal(Folder& folder) : folder_(folder) {}

  [[nodiscard]] const Index& index() const { return index_; }
  /// Applies the transactions committed since the last call. Throws if the file is of a later
  /// version.
  void catch_up();
  /// Whether the file is absent or has a corrupt record. Nothing after that record has been
  /// applied.
  [[nodiscard]] bool is_damaged() const { return is_damaged_; }
  /// The uncommitted records: their writer is still at work, or has died.
  [[nodiscard]] const std::vector<Record>& unfinished() const { return unfinished_; }
  /// Whether the file has so many more records than the index has items that it should be
  /// compacted.
  [[nodiscard]] bool is_long() const;

  // The caller of these three must hold the folder's lock.
  void append(std::vector<Record> records);
  /// Truncates the file to drop the uncommitted records.
  void abandon();
  /// Compacts the journal: atomically replaces the file with a snapshot of `index`.
  void replace(const Index& index);

 private:
  void apply(const Record& record);

  Folder& folder_;
  Descriptor file_;
  ino_t inode_ = 0;
  /// The file offset at which the last kDone ends.
  u64 done_ = 0;
  std::vector<Record> unfinished_;
  bool is_damaged_ = true;
  Index index_{0};
};

}  // namespace widelane::storage
