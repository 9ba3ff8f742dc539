#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "core/json.hpp"
#include "sequences.hpp"
#include "store/disk_tier.hpp"
#include "store/state.hpp"

namespace widelane::test {
namespace {

namespace fs = std::filesystem;
using storage::Folder;

class Disk : public InFolder {
 protected:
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
    Store store = storage::open_store({""}, small_chunks(), [&](std::string_view, double) {
      return storage::disk_tier(std::make_unique<Filling>(own(), left), 8 * 12288, 2);
    });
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
  EXPECT_EQ(chunk_files().size(), 40);
  Store store({"disk:" + own().parent_path().string()}, small_chunks());
  expect_tidy(store);
  EXPECT_EQ(chunk_files().size(), 40);
  const Store smaller({disk("120KiB")}, small_chunks());
  EXPECT_EQ(chunk_files().size(), 10);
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
