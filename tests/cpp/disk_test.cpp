#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <future>
#include <thread>

#include "core/json.hpp"
#include "sequences.hpp"
#include "store/disk_tier.hpp"
#include "store/state.hpp"

namespace widelane::test {
namespace {

namespace fs = std::filesystem;
using storage::Folder;

/// What a chunk of 16 tokens counts for in the capacity.
constexpr u64 kChunkBytes = 12288;

class Disk : public InFolder {
 protected:
  /// Opens a store with room for `chunks`, whose disk tier makes its system calls through `folder`.
  static Store store_in(std::unique_ptr<Folder> folder, u64 chunks) {
    return storage::open_store({""}, small_chunks(), [&](std::string_view, double) {
      return storage::disk_tier(std::move(folder), chunks * kChunkBytes, 2);
    });
  }

  [[nodiscard]] Store store_of(u64 chunks) const {
    return store_in(std::make_unique<Folder>(own()), chunks);
  }

  /// Includes the pending files.
  [[nodiscard]] std::vector<fs::path> chunk_files() const {
    std::vector<fs::path> files;
    for (const auto& entry : fs::recursive_directory_iterator(own())) {
      if (entry.is_regular_file() && entry.path().parent_path() != own()) files.push_back(entry);
    }
    return files;
  }

  /// The index names every file and no other, and they are whole.
  void expect_tidy(Store& store) const {
    Sequence(16, 999).save(store);
    ASSERT_TRUE(store.flush());
    const std::size_t files = chunk_files().size();
    const Fields tier = Fields::parse(store.verify().json, "verify").objects("tiers").front();
    EXPECT_EQ(tier.count("chunks", 0), files);
    EXPECT_EQ(tier.count("damaged", 0) + tier.count("incomplete", 0), 0);
  }
};

/// One that runs out of space at its nth write, of which half gets through, and stays full a while.
struct Filling : Folder {
  Filling(const fs::path& path, std::atomic<int>& left) : Folder(path), writes_left(left) {}

  void write(const Descriptor& file, u64 offset, storage::Bytes bytes) override {
    const int left = writes_left--;
    if (left >= 0)
      Folder::write(file, offset, bytes.first(left > 0 ? bytes.size() : bytes.size() / 2));
    if (left <= 0) throw Error("No space left on device");
  }

  std::atomic<int>& writes_left;
};

TEST_F(Disk, FillingUpAtAnyWriteLosesOnlyThatSave) {
  for (int writes = 0; writes < 24; ++writes) {
    SetUp();
    std::atomic<int> left = 1 << 20;
    Store store = store_in(std::make_unique<Filling>(own(), left), 8);
    const Sequence older(64, 0), earlier(32, 1), later(96, 2);
    older.save(store);
    earlier.save(store);
    ASSERT_TRUE(store.flush());
    left = writes;
    later.save(store);
    EXPECT_FALSE(store.flush());
    EXPECT_NE(store.metrics().find(R"(failures_total{tier="disk",operation="write"})"),
              std::string::npos);
    EXPECT_EQ(earlier.load(store).tokens, 32);
    EXPECT_LT(later.load(store).tokens, 96);
    store.flush();
    left = 1 << 20;
    later.save(store);
    EXPECT_TRUE(store.flush());
    EXPECT_EQ(later.load(store).tokens, 96);
    expect_tidy(store);
  }
}

/// Saves and flushes until it is killed, and reports each sequence that it has flushed.
[[noreturn]] void keep_saving(const std::string& tier, int seed, int pipe) {
  Store store({tier}, small_chunks());
  for (;; ++seed) {
    Sequence(72, seed, 16).save(store);
    if (!store.flush() || write(pipe, &seed, sizeof seed) < 0) _exit(1);
  }
}

TEST_F(Disk, WhatWasFlushedOutlivesTwoHundredKills) {
  std::vector<int> flushed;
  std::mt19937 random(1);
  for (int kill_count = 0; kill_count < 200; ++kill_count) {
    std::array<int, 2> ends{};
    ASSERT_EQ(pipe(ends.data()), 0);
    // It starts with the sequence that the last one was killed in.
    const int first = flushed.empty() ? 0 : flushed.back() + 1;
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) keep_saving(disk("1GiB"), first, ends[1]);
    close(ends[1]);
    const Descriptor reports(ends[0]);
    int seed = 0;
    ASSERT_EQ(read(reports.get(), &seed, sizeof seed), sizeof seed);
    usleep(random() % 1000);
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
    do {
      flushed.push_back(seed);
    } while (read(reports.get(), &seed, sizeof seed) > 0);
  }
  Store store({disk("1GiB")}, small_chunks());
  for (const int seed : flushed) ASSERT_EQ(Sequence(72, seed, 16).load(store).tokens, 72);
  expect_tidy(store);
}

TEST_F(Disk, WritersShareItsCapacity) {
  std::vector<std::jthread> writers;
  writers.reserve(4);
  for (int writer = 0; writer < 4; ++writer) {
    writers.emplace_back([&, writer] {
      Store store({disk("480KiB")}, small_chunks());
      for (int i = 0; i < 40; ++i) {
        Sequence(64, writer * 100 + i % 9, 16).save(store);
        Sequence(64, (writer + 1) % 4 * 100 + i % 7, 16).load(store);
      }
      EXPECT_TRUE(store.flush());
    });
  }
  writers.clear();
  // A writer whose chunk lost its parent during the write leaves that chunk's room unused.
  EXPECT_LE(chunk_files().size(), 40);
  Store store({"disk:" + own().parent_path().string()}, small_chunks());
  Sequence(64, 500).save(store);
  expect_tidy(store);
  EXPECT_EQ(chunk_files().size(), 40);
  const Store smaller({disk("120KiB")}, small_chunks());
  EXPECT_EQ(chunk_files().size(), 10);
}

enum class Step { kMidChunk, kBeforeRename, kAfterRename, kAfterRemove, kSync };

/// A folder that calls `action` the first time that a save reaches `step`.
class HookedFolder : public Folder {
 public:
  HookedFolder(const fs::path& path, Step step, std::function<void()> action)
      : Folder(path), step_(step), action_(std::move(action)) {}

  void write(const Descriptor& file, u64 offset, storage::Bytes bytes) override {
    // In these tests, only a chunk's frame is this long. The chunk's header is written before it.
    if (bytes.size() > 4096) reach(Step::kMidChunk);
    Folder::write(file, offset, bytes);
  }

  void rename(const std::string& from, const std::string& to) override {
    if (to != "index") reach(Step::kBeforeRename);
    Folder::rename(from, to);
    if (to != "index") reach(Step::kAfterRename);
  }

  void remove(const std::string& name) override {
    Folder::remove(name);
    reach(Step::kAfterRemove);
  }

  void sync(const Descriptor& file) override {
    if (status(file).st_size > 4096) reach(Step::kSync);
    Folder::sync(file);
  }

 private:
  void reach(Step step) {
    if (step == step_ && action_) std::exchange(action_, nullptr)();
  }

  Step step_;
  std::function<void()> action_;
};

class SharedDisk : public Disk {
 protected:
  /// Saves and flushes `sequence` through a store of its own, whose writer is held at `step` until
  /// `meanwhile` has returned. Returns that store's metrics.
  std::string save_held_at(Step step, const Sequence& sequence, u64 chunks,
                           const std::function<void()>& meanwhile) const {
    bool was_held = false;
    const auto hold = [&] {
      was_held = true;
      std::async(std::launch::async, meanwhile).get();
    };
    Store store = store_in(std::make_unique<HookedFolder>(own(), step, hold), chunks);
    sequence.save(store);
    EXPECT_TRUE(store.flush());
    EXPECT_TRUE(was_held);
    return store.metrics();
  }

  /// Saves `sequence` in another process, which is killed at `step`.
  void save_killed_at(Step step, const Sequence& sequence, u64 chunks) const {
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) {
      const auto die = [] { raise(SIGKILL); };
      Store store = store_in(std::make_unique<HookedFolder>(own(), step, die), chunks);
      sequence.save(store);
      store.flush();
      _exit(0);
    }
    int status = 0;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    ASSERT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
  }
};

TEST_F(SharedDisk, AWriterThatIsWritingOrSyncingKeepsNoOtherWaiting) {
  for (const Step step : {Step::kMidChunk, Step::kSync}) {
    SetUp();
    Store other = store_of(16);
    const Sequence held(48, 0), passing(48, 1);
    save_held_at(step, held, 16, [&] {
      passing.save(other);
      EXPECT_TRUE(other.flush());
      EXPECT_EQ(passing.load(other).tokens, 48);
    });
    EXPECT_EQ(held.load(other).tokens, 48);
    expect_tidy(other);
  }
}

TEST_F(SharedDisk, AChunkThatIsBeingWrittenIsPrivateAndIsLeftAloneByVerify) {
  Store other = store_of(4);
  const Sequence held(16, 0);
  save_held_at(Step::kMidChunk, held, 4, [&] {
    fs::remove(own() / "index");
    const Fields tier = Fields::parse(other.verify().json, "verify").objects("tiers").front();
    EXPECT_EQ(tier.count("chunks", 0) + tier.count("damaged", 0), 0);
    EXPECT_EQ(other.find(held.prefix, 16).tokens(), 0);
    ASSERT_EQ(chunk_files().size(), 1);
    const fs::path file = chunk_files().front();
    EXPECT_EQ(fs::status(file).permissions(), fs::perms::owner_read | fs::perms::owner_write);
    EXPECT_EQ(fs::status(file.parent_path()).permissions(), fs::perms::owner_all);
  });
  EXPECT_EQ(held.load(other).tokens, 16);
}

TEST_F(SharedDisk, AChunkThatIsBeingWrittenCountsAgainstTheCapacity) {
  Store other = store_of(4);
  const Sequence held(16, 0);
  save_held_at(Step::kMidChunk, held, 4, [&] {
    for (int seed = 1; seed <= 8; ++seed) Sequence(16, seed).save(other);
    EXPECT_TRUE(other.flush());
    EXPECT_EQ(chunk_files().size(), 4);
    const Store smaller = store_of(2);
    EXPECT_EQ(chunk_files().size(), 2);
  });
  EXPECT_EQ(held.load(other).tokens, 16);
  EXPECT_EQ(chunk_files().size(), 2);
}

TEST_F(SharedDisk, AnEvictedFileIsFreedAfterTheLockIsReleasedAndBeforeTheWrite) {
  // The kernel frees a removed file's blocks once no descriptor refers to it.
  const auto removed_but_open = [&] {
    return std::ranges::count_if(fs::directory_iterator("/proc/self/fd"), [&](const auto& link) {
      std::error_code closed;
      const std::string target = fs::read_symlink(link, closed);
      return target.starts_with(fs::canonical(own()).string()) && target.ends_with(" (deleted)");
    });
  };
  Store other = store_of(1);
  Sequence(16, 0).save(other);
  ASSERT_TRUE(other.flush());
  save_held_at(Step::kAfterRemove, Sequence(16, 1), 1, [&] { EXPECT_EQ(removed_but_open(), 1); });
  save_held_at(Step::kMidChunk, Sequence(16, 2), 1, [&] { EXPECT_EQ(removed_but_open(), 0); });
}

TEST_F(SharedDisk, AChunkIsDroppedIfTheCapacityFallsBelowItDuringTheWrite) {
  save_held_at(Step::kMidChunk, Sequence(16, 0), 4,
               [&] { const Store smaller({disk("8KiB")}, small_chunks()); });
  EXPECT_EQ(chunk_files().size(), 0);
}

TEST_F(SharedDisk, TwoWritersOfTheSameChunksStoreThemOnce) {
  Store other = store_of(8);
  const Sequence sequence(48, 0);
  const std::string metrics = save_held_at(Step::kMidChunk, sequence, 8, [&] {
    sequence.save(other);
    EXPECT_TRUE(other.flush());
  });
  EXPECT_NE(metrics.find("written_bytes_total{tier=\"disk\"} 0\n"), std::string::npos);
  EXPECT_EQ(chunk_files().size(), 3);
  EXPECT_EQ(sequence.load(other).tokens, 48);
  expect_tidy(other);
}

TEST_F(SharedDisk, AChunkIsDroppedIfItsParentIsClearedDuringTheWrite) {
  Store other = store_of(4);
  Sequence(16, 0).save(other);
  ASSERT_TRUE(other.flush());
  save_held_at(Step::kMidChunk, Sequence(32, 0), 4, [&] { other.clear(); });
  EXPECT_EQ(chunk_files().size(), 0);
}

TEST_F(SharedDisk, AKilledWritersChunkIsNotServedAndTheNextWriterTakesItsRoom) {
  for (const Step step : {Step::kMidChunk, Step::kBeforeRename, Step::kAfterRename}) {
    SetUp();
    const Sequence killed(16, 0), next(64, 1);
    save_killed_at(step, killed, 4);
    ASSERT_EQ(chunk_files().size(), 1);
    Store store = store_of(4);
    EXPECT_EQ(store.find(killed.prefix, 16).tokens(), 0);
    next.save(store);
    EXPECT_TRUE(store.flush());
    EXPECT_EQ(next.load(store).tokens, 64);
    EXPECT_EQ(chunk_files().size(), 4);
  }
}

TEST_F(SharedDisk, ClearRemovesWhatAKilledWriterLeftAndNoForeignFile) {
  save_killed_at(Step::kMidChunk, Sequence(16, 0), 4);
  const fs::path foreign = own() / "pending" / "notes";
  std::ofstream(foreign) << "mine";
  Store({"disk:" + own().parent_path().string()}).clear();
  EXPECT_EQ(chunk_files(), std::vector{foreign});
}

TEST_F(Disk, ALongJournalIsRewrittenUnderAReader) {
  Store reader({disk()}, small_chunks());
  Store writer({disk()}, small_chunks());
  const Sequence sequence(1600, 0);
  for (int i = 0; i < 400; ++i) sequence.save(writer);
  writer.flush();
  EXPECT_LT(fs::file_size(own() / "index"), 20'000 * 64);
  EXPECT_EQ(sequence.load(reader).tokens, 1600);
}

TEST_F(Disk, ADamagedIndexIsRebuiltFromTheFiles) {
  const Sequence sequence(100, 0);
  std::mt19937 random(1);
  for (int round = 0; round < 60; ++round) {
    {
      Store store({disk()}, small_chunks());
      EXPECT_EQ(sequence.load(store).tokens, round == 0 ? 0 : 100) << round;
      sequence.save(store);
    }
    if (round % 10 == 0) {
      fs::remove(own() / "index");
      continue;
    }
    std::fstream index(own() / "index", std::ios::in | std::ios::out | std::ios::binary);
    index.seekp(static_cast<std::streamoff>(random() % (fs::file_size(own() / "index") - 8)))
        << "spoiled!";
  }
}

TEST_F(Disk, ALockThatIsNeverGivenBackFailsWritesAndNotReads) {
  StoreOptions options = small_chunks();
  options.timeout_seconds = 0.05;
  Store store({disk()}, options);
  Sequence(32, 0).save(store);
  ASSERT_TRUE(store.flush());
  Folder folder(own());
  const storage::FolderLock stuck(folder, 1);
  Sequence(32, 1).save(store);
  EXPECT_FALSE(store.flush());
  EXPECT_EQ(Sequence(32, 0).load(store).tokens, 32);
}

}  // namespace
}  // namespace widelane::test
