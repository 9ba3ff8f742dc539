// What a program outside the library can do with a store. It includes public headers only.
#include "widelane/pool.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <limits>
#include <map>
#include <mutex>
#include <numeric>
#include <optional>
#include <thread>

#include "widelane/buffer.hpp"
#include "widelane/interrupt.hpp"
#include "widelane/store.hpp"

namespace widelane {
namespace {

struct Server {
  std::mutex mutex;
  std::map<std::string, std::string> values;
  std::atomic<bool> is_down = false;
  std::atomic<bool> stalls_writes = false;
};

class MapBackend final : public PoolBackend {
 public:
  explicit MapBackend(Server& server) : server_(server) {}

  [[nodiscard]] std::string place() const override { return "a map"; }
  std::uint64_t capacity() override { return 0; }

  void get(std::span<const Read> reads, ReadProgress& progress, const OnRead& on_read) override {
    for (std::size_t i = 0; i < reads.size() && !progress.is_cancelled; ++i) {
      const std::optional<std::string> value = value_of(reads[i].key);
      if (!value) {
        on_read(i, Outcome::kAbsent);
        continue;
      }
      const std::span<std::byte> buffer = reads[i].buffer_for(value->size());
      std::ranges::copy(std::as_bytes(std::span(*value)).first(buffer.size()), buffer.begin());
      progress.received += value->size();
      on_read(i, buffer.empty() ? Outcome::kRefused : Outcome::kValue);
    }
  }

  void set(std::span<const Write> writes) override {
    while (server_.stalls_writes) {
      check_interrupt();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    const auto lock = connect();
    for (const Write& write : writes) server_.values[write.key] = joined(write);
  }

  bool set_new(const Write& write) override {
    const auto lock = connect();
    return server_.values.emplace(write.key, joined(write)).second;
  }

  void append(const Write& write, std::size_t kept) override {
    const auto lock = connect();
    std::string& value = server_.values[write.key].append(joined(write));
    if (value.size() > 2 * kept) value.erase(0, value.size() - kept);
  }

  void touch(std::span<const std::string> /*keys*/) override {}

  void erase(std::span<const std::string> keys) override {
    const auto lock = connect();
    for (const std::string& key : keys) server_.values.erase(key);
  }

  std::vector<std::string> keys_from(const std::string& start) override {
    const auto lock = connect();
    std::vector<std::string> keys;
    for (const auto& [key, value] : server_.values) {
      if (key.starts_with(start)) keys.push_back(key);
    }
    return keys;
  }

 private:
  static std::string joined(const Write& write) {
    std::string value;
    for (const auto piece : write.pieces)
      value.append(reinterpret_cast<const char*>(piece.data()), piece.size());
    return value;
  }

  std::unique_lock<std::mutex> connect() {
    if (server_.is_down) throw Error("the map is down");
    return std::unique_lock(server_.mutex);
  }

  std::optional<std::string> value_of(const std::string& key) {
    const auto lock = connect();
    const auto found = server_.values.find(key);
    if (found == server_.values.end()) return {};
    return found->second;
  }

  Server& server_;
};

class PublicStore : public testing::Test {
 protected:
  static constexpr std::int64_t kTokens = 64;
  static constexpr std::int64_t kChannels = 32;

  PublicStore() {
    prefix.tokens.resize(kTokens);
    std::iota(prefix.tokens.begin(), prefix.tokens.end(), 1);
    std::iota(keys.begin(), keys.end(), 0.5F);
  }

  Store open(const std::vector<std::string>& tiers, bool mirrors = false) {
    return Store(tiers, {.chunk_tokens = 16,
                         .log = [](const std::string&) {},
                         .open_pool =
                             [this](std::string_view spec, double) {
                               return spec == "map://" ? std::make_unique<MapBackend>(server)
                                                       : nullptr;
                             },
                         .mirrors_memory_tiers = mirrors});
  }

  static PagedKv pages(std::vector<float>& values) {
    return {{{0, {values.data(), DType::kFloat32, {1, 1, kTokens, kChannels}}}}};
  }

  /// Returns the tokens that were loaded, after checking their values.
  std::int64_t load(Store& store) {
    std::vector<float> loaded(keys.size());
    const std::int64_t tokens =
        store.load(store.find(prefix, kTokens), {0, kTokens}, pages(loaded)).tokens;
    EXPECT_TRUE(std::equal(keys.begin(), keys.begin() + tokens * kChannels, loaded.begin()));
    return tokens;
  }

  Server server;
  Prefix prefix{"a model"};
  std::vector<float> keys = std::vector<float>(kTokens * kChannels);
};

TEST_F(PublicStore, SavesAndLoadsThroughABackEndOfTheCallers) {
  Store writer = open({"map://"});
  writer.save(prefix, pages(keys));
  ASSERT_TRUE(writer.flush());
  for (const auto& [key, value] : server.values) EXPECT_TRUE(key.starts_with(kPoolKeyPrefix));

  Store reader = open({"ram:1MiB", "map://"});
  EXPECT_EQ(load(reader), kTokens);
  EXPECT_NE(reader.stats().text.find("pool (a map): 4 chunks"), std::string::npos);

  // The clear log carries this to the copies in the reader's RAM.
  writer.clear();
  EXPECT_EQ(load(reader), 0);
}

TEST_F(PublicStore, ABackEndThatFailsGivesAMiss) {
  Store store = open({"map://"});
  store.save(prefix, pages(keys));
  ASSERT_TRUE(store.flush());
  server.is_down = true;
  EXPECT_EQ(load(store), 0);
  store.save(prefix, pages(keys));
  EXPECT_FALSE(store.flush());
  server.is_down = false;
  EXPECT_EQ(load(store), kTokens);
}

TEST_F(PublicStore, ATierThatNobodyKnowsIsRefused) { EXPECT_THROW(open({"tape://"}), Error); }

TEST_F(PublicStore, AWaitIsInterruptedAndTheWritesGoOn) {
  Store store = open({"map://"});
  server.stalls_writes = true;
  store.save(prefix, pages(keys));
  {
    const InterruptScope scope([] { throw_interrupted(); });
    EXPECT_THROW(store.flush(), Interrupted);
  }
  EXPECT_TRUE(store.has_queued_writes());
  server.stalls_writes = false;
  store.finish_writes(std::numeric_limits<double>::infinity());
  EXPECT_FALSE(store.has_queued_writes());
  EXPECT_TRUE(store.flush());
  EXPECT_EQ(load(store), kTokens);
}

TEST_F(PublicStore, WritesThatOutlastTheirTimeAreGivenUp) {
  Store store = open({"map://"});
  server.stalls_writes = true;
  store.save(prefix, pages(keys));
  store.finish_writes(0.01);
  EXPECT_FALSE(store.has_queued_writes());
  EXPECT_FALSE(store.flush());
  EXPECT_EQ(load(store), 0);
}

TEST_F(PublicStore, AMirrorFindsWhatAnotherStoreHoldsInMemory) {
  Store worker = open({"ram:1MiB"});
  Store scheduler = open({"ram:1MiB"}, true);
  EXPECT_EQ(worker.take_tier_updates(), "");
  worker.save(prefix, pages(keys));
  EXPECT_EQ(scheduler.find(prefix, kTokens).tokens(), 0);
  scheduler.apply_tier_updates(worker.take_tier_updates());
  EXPECT_EQ(scheduler.find(prefix, kTokens).tokens(), kTokens);
  worker.clear();
  scheduler.apply_tier_updates(worker.take_tier_updates());
  EXPECT_EQ(scheduler.find(prefix, kTokens).tokens(), 0);
}

TEST_F(PublicStore, UpdatesThatDoNotFitAreRefused) {
  Store worker = open({"ram:1MiB", "ram:1MiB"});
  EXPECT_EQ(worker.take_tier_updates(), "");
  worker.save(prefix, pages(keys));
  const std::string updates = worker.take_tier_updates();
  EXPECT_THROW(open({"ram:1MiB"}, true).apply_tier_updates(updates), Error);
  EXPECT_THROW(open({"ram:1MiB", "ram:1MiB"}, true).apply_tier_updates(updates.substr(1)), Error);
}

TEST(PublicBuffer, IsAlignedAndAMissingDeviceIsRefused) {
  const auto buffer = allocate_buffer(1000, Device::cpu());
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(buffer.get()) % 256, 0);
  std::fill_n(buffer.get(), 1000, std::byte{1});
  EXPECT_NO_THROW(require_device(Device::cpu()));
  EXPECT_THROW(require_device(Device::cuda(gpu_count())), Error);
  EXPECT_THROW(allocate_buffer(1, Device::cuda(gpu_count())), Error);
}

}  // namespace
}  // namespace widelane
