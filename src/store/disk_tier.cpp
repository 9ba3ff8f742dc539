// The disk tier keeps each chunk in a file, and its index in a journal that all processes share.
#include "store/disk_tier.hpp"

#include <fcntl.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "store/journal.hpp"
#include "store/pending_file.hpp"
#include "widelane/interrupt.hpp"

namespace widelane::storage {
namespace {

constexpr u64 kDefaultCapacity = u64{32} << 30;
// Beyond this many files, one syncfs() is quicker than an fsync() of each.
constexpr std::size_t kMostFilesSynced = 512;
constexpr std::size_t kMostErasedAtOnce = 1024;
constexpr std::size_t kMostFilesKeptOpen = 16;

std::string file_of(Id id) {
  const std::string name = to_hex(id);
  return name.substr(0, 2).append("/").append(name, 2);
}

class DiskTier final : public Tier {
 public:
  DiskTier(std::unique_ptr<Folder> folder, std::optional<u64> capacity, double timeout)
      : folder_(std::move(folder)),
        given_capacity_(capacity),
        timeout_(timeout),
        journal_(*folder_) {
    journal_.catch_up();
    if (!journal_.is_damaged() && capacity.value_or(index().capacity()) == index().capacity())
      return;
    // Taking the write lock repairs the journal and records the capacity. If the disk is full or
    // locked, the tier still opens, and later calls report the fault.
    try {
      const WriteLock write_lock(*this);
    } catch (const Error&) {
      if (!folder_->open("lock", O_RDWR | O_CREAT)) throw;
    }
  }

  [[nodiscard]] Kind kind() const override { return Kind::kDisk; }
  [[nodiscard]] std::string place() const override { return folder_->path().parent_path(); }

  u64 capacity() override {
    const std::scoped_lock lock(mutex_);
    return index().capacity();
  }

  std::vector<std::optional<Entry>> find(std::span<const Name> names) override {
    const std::scoped_lock lock(mutex_);
    journal_.catch_up();
    std::vector<std::optional<Entry>> found(names.size());
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (const Index::Item* item = index().find(names[i].id))
        found[i] = Entry{names[i], item->bytes};
    }
    return found;
  }

  void read(std::span<const Entry> entries, ReadProgress& progress,
            const Deliver& deliver) override {
    for (std::size_t i = 0; i < entries.size() && !progress.is_cancelled; ++i) {
      check_interrupt();
      ReadResult result = read(entries[i], progress);
      progress.received += entries[i].bytes;
      if (!result.chunk) remove_unreadable(entries[i], result.damage.empty());
      deliver(i, std::move(result));
    }
  }

  /// Takes the write lock twice: to reserve room for the chunk, and to commit it. The chunk's bytes
  /// are written in between, while other writers are free to do the same.
  Put put(const ChunkPtr& chunk) override {
    const Label& label = chunk->label();
    const std::vector<Bytes> pieces = chunk->pieces();
    const u64 bytes = blocks_of(chunk->size());
    std::optional<PendingFile> file;
    {
      WriteLock write_lock(*this);
      if (index().find(label.id()) != nullptr) return Put::kPresent;
      const u64 reserved = sweep_pending_files(*folder_);
      if (!make_room(write_lock, label.parent, reserved + bytes)) return Put::kDeclined;
      file.emplace(*folder_, chunk->size());
    }
    file->write(pieces);

    // Meanwhile, another writer may have stored the same chunk, removed its parent or lowered the
    // capacity.
    WriteLock write_lock(*this);
    if (index().find(label.id()) != nullptr) return Put::kPresent;
    if (!make_room(write_lock, label.parent, bytes)) return Put::kDeclined;
    write_lock.change({{.kind = Record::Kind::kAdd,
                        .is_reuse = index().was_evicted_recently(label.id()),
                        .bytes = bytes,
                        .id = label.id(),
                        .owner = label.owner,
                        .parent = label.parent}},
                      [&] { file->rename_to(file_of(label.id())); });
    if (unsynced_.size() <= kMostFilesSynced) unsynced_.push_back(label.id());
    return Put::kStored;
  }

  void touch(std::span<const Name> names, bool is_reuse) override {
    const auto found = find(names);
    std::vector<Record> records;
    for (const auto& entry : found | std::views::reverse) {
      if (entry)
        records.push_back(
            {.kind = Record::Kind::kTouch, .is_reuse = is_reuse, .id = entry->name.id});
    }
    if (!records.empty()) WriteLock(*this).change(std::move(records), [] {});
  }

  void erase(std::span<const Entry> entries) override {
    std::vector<Id> ids;
    for (const Entry& entry : entries) ids.push_back(entry.name.id);
    WriteLock write_lock(*this);
    remove(write_lock, ids);
  }

  void sync() override {
    // Syncs run one at a time. Another thread may have taken this thread's files from `unsynced_`,
    // and this call must not return before they are synced.
    const std::scoped_lock sync_lock(sync_mutex_);
    std::vector<Id> ids;
    {
      const std::scoped_lock lock(mutex_);
      ids.swap(unsynced_);
    }
    if (ids.empty()) return;
    if (ids.size() > kMostFilesSynced) return folder_->sync_all();
    std::set<std::string> names{".", "index"};
    for (const Id id : ids) names.insert({file_of(id), file_of(id).substr(0, 2)});
    for (const std::string& name : names | std::views::reverse) {
      if (const Descriptor file = folder_->open(name, O_RDONLY)) folder_->sync(file);
    }
  }

  void list(const std::function<void(const Entry&)>& visit) override {
    const std::scoped_lock lock(mutex_);
    journal_.catch_up();
    index().for_each([&](const Index::Item& item) { visit({{item.id, item.owner}, item.bytes}); });
  }

  void repair(const std::function<bool(const Owner&)>& /*owners*/) override {
    const WriteLock write_lock(*this);
    sweep_pending_files(*folder_);
    rebuild();
  }

  std::string read_clear_log() override {
    const Descriptor file = folder_->open("cleared", O_RDONLY);
    if (!file) return {};
    std::string log(2 * kKeptLogBytes, '\0');
    log.resize(folder_->read(file, 0, std::as_writable_bytes(std::span(log))));
    return log;
  }

  void append_clear_log(std::string_view records) override {
    const WriteLock write_lock(*this);
    std::string log = read_clear_log().append(records);
    if (log.size() > 2 * kKeptLogBytes) log.erase(0, log.size() - kKeptLogBytes);
    folder_->write(folder_->open("cleared.new", O_WRONLY | O_CREAT | O_TRUNC), 0,
                   std::as_bytes(std::span(log)));
    folder_->rename("cleared.new", "cleared");
  }

 private:
  /// Exclusive write access to the journal and the files that it names, among threads and among
  /// processes. Taking it first recovers from a writer that died, compacts a long journal, and
  /// applies a new capacity.
  class WriteLock {
   public:
    explicit WriteLock(DiskTier& tier)
        : tier_(tier),
          write_mutex_(tier.write_mutex_),
          folder_(*tier.folder_, tier.timeout_),
          index_(tier.mutex_) {
      Journal& journal = tier.journal_;
      journal.catch_up();
      if (journal.is_damaged()) tier.rebuild();
      if (!journal.unfinished().empty()) roll_back();
      if (journal.is_long()) journal.replace(journal.index());
      if (const auto capacity = tier.given_capacity_) {
        change({{.kind = Record::Kind::kCapacity, .bytes = *capacity}}, [] {});
        tier.given_capacity_.reset();
        tier.make_room(*this, {}, std::min(sweep_pending_files(*tier.folder_), *capacity));
      }
    }

    /// One transaction of the write-ahead journal: appends `records`, runs `work` to change the
    /// files, and commits. The index is unlocked during `work`, so that lookups can go on.
    template <class Work>
    void change(std::vector<Record> records, const Work& work) {
      try {
        tier_.journal_.append(std::move(records));
        index_.unlock();
        work();
        index_.lock();
        tier_.journal_.append({Record{}});
      } catch (const Error&) {
        if (!index_.owns_lock()) index_.lock();
        tier_.journal_.catch_up();
        roll_back();
        throw;
      }
    }

    /// Keeps a chunk's file open until the lock is released. Freeing a removed file's blocks can
    /// take as long as writing them, and the kernel puts it off until the file's last close.
    void keep_open(Id id) {
      if (kept_open_.size() < kMostFilesKeptOpen)
        kept_open_.push_back(tier_.folder_->open(file_of(id), O_PATH));
    }

    void close_kept_files() { kept_open_.clear(); }

   private:
    /// Resolves an uncommitted transaction. An add is undone by removing its file, and an erase is
    /// completed and committed.
    void roll_back() {
      std::vector<Record> erased;
      for (const Record& record : tier_.journal_.unfinished()) {
        if (record.kind == Record::Kind::kErase) erased.push_back(record);
        if (record.kind == Record::Kind::kErase || record.kind == Record::Kind::kAdd)
          tier_.folder_->remove(file_of(record.id));
      }
      if (erased.empty()) return tier_.journal_.abandon();
      tier_.journal_.append({Record{}});
    }

    DiskTier& tier_;
    /// Declared before the locks, so that it is destroyed after them.
    std::vector<Descriptor> kept_open_;
    std::scoped_lock<std::mutex> write_mutex_;
    FolderLock folder_;
    std::unique_lock<std::mutex> index_;
  };

  [[nodiscard]] const Index& index() const { return journal_.index(); }

  ReadResult read(const Entry& entry, const ReadProgress& progress) {
    const Descriptor file = folder_->open(file_of(entry.name.id), O_RDONLY);
    if (!file) return {};
    const u64 size = folder_->status(file).st_size;
    if (size > entry.bytes + entry.bytes / 2) return {{}, "its file has grown"};
    Buffer buffer = Buffer::of(size, progress.destination);
    buffer.bytes = buffer.bytes.first(folder_->read(file, 0, buffer.bytes));
    return parse_result(buffer, entry.name);
  }

  /// Removes a chunk that could not be read. It checks the file again under the write lock, because
  /// another process may have been rewriting it during the first read.
  void remove_unreadable(const Entry& entry, bool was_absent) {
    WriteLock write_lock(*this);
    const bool is_rewritten = was_absent ? folder_->status(file_of(entry.name.id)).has_value()
                                         : read(entry, {}).chunk != nullptr;
    if (!is_rewritten && index().find(entry.name.id) != nullptr)
      remove(write_lock, std::array{entry.name.id});
  }

  /// Evicts chunks until `bytes` of the capacity are free. Returns false, and evicts nothing, if
  /// that cannot be done with `parent` in the tier.
  bool make_room(WriteLock& write_lock, Id parent, u64 bytes) {
    const auto victims = index().victims_for(parent, bytes);
    if (!victims) return false;
    for (const Id id : *victims) write_lock.keep_open(id);
    remove(write_lock, *victims);
    count_evictions(*victims);
    return true;
  }

  void remove(WriteLock& write_lock, std::span<const Id> ids) {
    while (!ids.empty()) {
      check_interrupt();
      const auto some = ids.first(std::min(ids.size(), kMostErasedAtOnce));
      std::vector<Record> records;
      for (const Id id : some) records.push_back({.kind = Record::Kind::kErase, .id = id});
      const auto remove_files = [&] {
        for (const Id id : some) folder_->remove(file_of(id));
      };
      try {
        write_lock.change(records, remove_files);
      } catch (const Error&) {
        // On a full disk, removing the files first frees the space for the journal's records.
        write_lock.close_kept_files();
        remove_files();
        write_lock.change(records, [] {});
      }
      ids = ids.subspan(some.size());
    }
  }

  /// Rebuilds the index from the chunk files that exist. Whatever can still be read of the old
  /// index supplies their ages.
  void rebuild() {
    std::vector<Index::Item> found;
    for (const std::string& inner : folder_->names_in(".")) {
      if (!from_hex<u8>(inner)) continue;
      check_interrupt();
      for (const std::string& name : folder_->names_in(inner)) {
        if (const auto id = from_hex<Id>(inner + name)) {
          if (const auto item = item_of(*id)) found.push_back(*item);
        }
      }
    }
    std::ranges::sort(found, {}, &Index::Item::id);
    const u64 capacity = index().capacity() > 0
                             ? index().capacity()
                             : std::min(kDefaultCapacity, folder_->free_bytes() / 2);
    Index rebuilt(given_capacity_.value_or(capacity));
    for (const Index::Item& item : found) {
      if (index().find(item.id) == nullptr) rebuilt.restore(item);
    }
    index().for_each([&](const Index::Item& item) {
      if (std::ranges::binary_search(found, item.id, {}, &Index::Item::id)) rebuilt.restore(item);
    });
    journal_.replace(rebuilt);
  }

  std::optional<Index::Item> item_of(Id id) {
    if (const Index::Item* known = index().find(id)) return *known;
    const auto status = folder_->status(file_of(id));
    if (!status || !S_ISREG(status->st_mode)) return {};
    std::array<std::byte, Chunk::kLabelBytes> start{};
    folder_->read(folder_->open(file_of(id), O_RDONLY), 0, start);
    const Owner owner = Chunk::label_of(start).value_or(Label{}).owner;
    return Index::Item{id, owner, blocks_of(std::min<u64>(status->st_size, kMostChunkBytes)), 0, 0};
  }

  std::unique_ptr<Folder> folder_;
  /// The capacity that the user gave. It is reset once the journal has recorded it.
  std::optional<u64> given_capacity_;
  double timeout_;
  std::mutex write_mutex_;
  std::mutex sync_mutex_;
  std::mutex mutex_;
  Journal journal_;
  std::vector<Id> unsynced_;
};

}  // namespace

std::unique_ptr<Tier> disk_tier(std::unique_ptr<Folder> folder, std::optional<u64> capacity,
                                double timeout) {
  return std::make_unique<DiskTier>(std::move(folder), capacity, timeout);
}

}  // namespace widelane::storage
