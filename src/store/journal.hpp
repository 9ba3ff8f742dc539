// The disk tier's index, as a file of changes that each process replays. docs/store-format.md has
// the layout.
//
// A writer holds the folder's lock. It appends its changes, makes the files agree with them, and
// appends kDone. Readers need no lock, and go no further than the last kDone.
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
  /// For kKeep, `low` is the time.
  Id parent{};
};

/// One thread may use it at a time.
class Journal {
 public:
  explicit Journal(Folder& folder) : folder_(folder) {}

  [[nodiscard]] const Index& index() const { return index_; }
  /// Applies what has been done since the last call. Throws if the format is a later one.
  void catch_up();
  /// It is absent, or a record is not whole. What came after that has not been applied.
  [[nodiscard]] bool is_damaged() const { return is_damaged_; }
  /// Changes that are under way, or whose writer has died.
  [[nodiscard]] const std::vector<Record>& unfinished() const { return unfinished_; }
  [[nodiscard]] bool is_long() const;

  // These need the lock.
  void append(std::vector<Record> records);
  /// Forgets the unfinished changes.
  void abandon();
  /// Replaces the file with the shortest one that gives `index`.
  void replace(const Index& index);

 private:
  void apply(const Record& record);

  Folder& folder_;
  Descriptor file_;
  ino_t inode_ = 0;
  /// Where the last kDone ends.
  u64 done_ = 0;
  std::vector<Record> unfinished_;
  bool is_damaged_ = true;
  Index index_{0};
};

}  // namespace widelane::storage
