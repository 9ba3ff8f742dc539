#include <future>
#include <thread>

#include "sequences.hpp"
#include "store/state.hpp"

namespace widelane::test {
namespace {

using namespace storage;

/// Memory that passes for a pool, and gives out as many chunks as it is allowed to.
class Valve final : public Tier {
 public:
  std::atomic<int> reads_allowed = 1 << 20;
  std::atomic<bool> takes_writes = true;

  [[nodiscard]] Kind kind() const override { return Kind::kPool; }
  [[nodiscard]] std::string place() const override { return "a valve"; }
  u64 capacity() override { return 0; }
  void touch(std::span<const Name> names, bool is_reuse) override {
    inner_->touch(names, is_reuse);
  }
  void erase(std::span<const Entry> entries) override { inner_->erase(entries); }
  void list(const std::function<void(const Entry&)>& visit) override { inner_->list(visit); }

  std::vector<std::optional<Entry>> find(std::span<const Name> names) override {
    auto found = inner_->find(names);
    for (auto& entry : found) {
      if (entry) entry->held.reset();
    }
    return found;
  }

  /// It pays no heed to being cancelled, like a disk that hangs.
  void read(std::span<const Entry> entries, ReadProgress& progress,
            const Deliver& deliver) override {
    for (std::size_t i = 0; i < entries.size(); ++i) {
      for (int left = 0;
           (left = reads_allowed) <= 0 || !reads_allowed.compare_exchange_weak(left, left - 1);)
        usleep(200);
      const auto entry = inner_->find({&entries[i].name, 1}).front();
      progress.received += entries[i].bytes;
      deliver(i, {entry ? entry->held : nullptr});
    }
  }

  Put put(const ChunkPtr& chunk) override {
    while (!takes_writes) usleep(200);
    return inner_->put(chunk);
  }

 private:
  std::unique_ptr<Tier> inner_ = memory_tier(1 << 30, Device::cpu());
};

class BehindAValve : public testing::Test {
 protected:
  static StoreOptions options() {
    StoreOptions given = small_chunks();
    given.write_buffer_bytes = 30'000;
    return given;
  }

  void SetUp() override {
    sequence.save(store);
    store.flush();
  }
  void TearDown() override { valve->reads_allowed = 1 << 20; }

  [[nodiscard]] bool decided(const std::string& decision, int times = 1) const {
    return store.metrics().find("{decision=\"" + decision + "\"} " + std::to_string(times)) !=
           std::string::npos;
  }

  Valve* valve = nullptr;
  Store store = open_store({""}, options(), [&](std::string_view, double) {
    auto own = std::make_unique<Valve>();
    valve = own.get();
    return own;
  });
  const Sequence sequence{256, 0};
};

TEST_F(BehindAValve, AStalledFetchIsMetByComputing) {
  valve->reads_allowed = 6;
  std::int64_t reached = 0;
  Recompute recompute{{4e-3, 1e9}, [&](TokenRange range, const auto&) {
                        EXPECT_EQ(std::exchange(reached, range.last), range.first);
                        usleep(4000 * range.size());
                        return 1.0;
                      }};
  const Store::Loaded loaded = sequence.load(store, &recompute);
  EXPECT_EQ(loaded.tokens, 256);
  EXPECT_EQ(loaded.computed, reached);
  EXPECT_GE(reached, 160);
  EXPECT_TRUE(decided(reached < 256 ? "both" : "recompute"));
}

TEST_F(BehindAValve, LateChunksTouchNothing) {
  valve->reads_allowed = 0;
  Recompute recompute{{1e-5, 1e9}, [](TokenRange, const auto&) { return 1.0; }};
  std::vector<std::int32_t> memory(sequence.kv.size());
  const auto loaded = store.load(store.find(sequence.prefix, 256), {0, 256}, sequence.pages(memory),
                                 {}, &recompute);
  EXPECT_EQ(loaded.computed, 256);
  valve->reads_allowed = 16;
  while (valve->reads_allowed > 0) usleep(200);
  usleep(20'000);
  EXPECT_EQ(memory, std::vector<std::int32_t>(memory.size()));
}

TEST_F(BehindAValve, ComputingThatIsOvertakenIsDropped) {
  valve->reads_allowed = 0;
  Recompute recompute{{1e-5, 1e9}, [&](TokenRange, const auto& is_overtaken) {
                        EXPECT_FALSE(is_overtaken());
                        valve->reads_allowed = 16;
                        while (!is_overtaken()) usleep(200);
                        return 0.1;
                      }};
  const Store::Loaded loaded = sequence.load(store, &recompute);
  EXPECT_EQ(std::pair(loaded.computed, loaded.tokens), std::pair(0L, 256L));
  EXPECT_TRUE(decided("fetch"));
}

TEST_F(BehindAValve, ALinkThatWasSeenToStallIsLeftAlone) {
  valve->reads_allowed = 0;
  Recompute recompute{{1e-5, 1e9}, [](TokenRange, const auto&) { return usleep(150'000) + 1.0; }};
  const Store::Hit hit = store.find(sequence.prefix, 256);
  EXPECT_EQ(store.worth_fetching(hit, 0, recompute.speed), 256);
  EXPECT_EQ(sequence.load(store, &recompute).computed, 256);
  EXPECT_EQ(sequence.load(store, &recompute).tokens, 0);
  EXPECT_EQ(store.worth_fetching(hit, 32, recompute.speed), 32);
  EXPECT_TRUE(decided("recompute", 3));
}

TEST_F(BehindAValve, WhatIsEvictedAfterALookupEndsThePrefix) {
  const Store::Hit hit = store.find(sequence.prefix, 256);
  const Label label = Chain(sequence.prefix, options()).full()[5].label;
  valve->erase(std::array{Entry{{label.id(), label.owner}}});
  std::vector<std::int32_t> memory(sequence.kv.size());
  EXPECT_EQ(store.load(hit, {0, 256}, sequence.pages(memory)).tokens, 80);
  EXPECT_EQ(store.load(hit, {100, 256}, sequence.pages(memory)).tokens, 256);
}

TEST_F(BehindAValve, ASaveWaitsAtTheCapAndWhatWaitsIsFound) {
  valve->takes_writes = false;
  const Sequence other(256, 1);
  auto saving = std::async(std::launch::async, [&] { other.save(store); });
  while (store.find(other.prefix, 256).tokens() < 48) usleep(200);
  EXPECT_EQ(saving.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  EXPECT_EQ(other.load(store).tokens, 48);
  valve->takes_writes = true;
  saving.get();
  EXPECT_TRUE(store.flush());
  EXPECT_EQ(other.load(store).tokens, 256);
}

TEST_F(BehindAValve, QueuedSavesReturnAtOnceAndEndInOrder) {
  valve->takes_writes = false;
  const Sequence large(256, 1), small(16, 2);
  const Transfer first = store.save_async({large.part(large.kv)});
  const Transfer second = store.save_async({small.part(small.kv)});
  while (store.find(large.prefix, 256).tokens() < 48) usleep(200);
  EXPECT_FALSE(first.done() || second.done());
  EXPECT_EQ(store.find(small.prefix, 16).tokens(), 0);
  valve->takes_writes = true;
  EXPECT_TRUE(store.flush());
  EXPECT_TRUE(first.done() && second.done());
  EXPECT_FALSE(store.has_queued_writes());
  EXPECT_EQ(large.load(store).tokens + small.load(store).tokens, 272);
}

TEST_F(BehindAValve, AQueuedLoadStopsAtTheFirstMissingToken) {
  const Sequence longer(300, 5, 256), shared(256, 5, 256);
  shared.save(store);
  store.flush();
  std::vector<std::int32_t> first(sequence.kv.size()), second(longer.kv.size()),
      third(first.size());
  valve->reads_allowed = 0;
  const QueuedLoad load =
      store.load_async({sequence.part(first), longer.part(second), sequence.part(third)});
  EXPECT_FALSE(load.done());
  valve->reads_allowed = 1 << 20;
  EXPECT_EQ(load.tokens(), 512);
  EXPECT_EQ(first, sequence.kv);
  EXPECT_EQ(third, std::vector<std::int32_t>(third.size()));
}

TEST_F(BehindAValve, AQueuedSaveKeepsItsFailureAndDropsItsOwner) {
  const Sequence other(32, 1);
  PagedPrefix wrong = other.part(other.kv);
  wrong.kv.blocks = {7};
  const Transfer bad = store.save_async({wrong}), good = store.save_async({other.part(other.kv)});
  const auto owner = std::make_shared<int>();
  good.keep(owner);
  good.wait();
  EXPECT_EQ(owner.use_count(), 1);
  EXPECT_THROW(bad.wait(), Error);
  EXPECT_FALSE(store.flush());
  EXPECT_EQ(other.load(store).tokens, 32);
}

TEST_F(BehindAValve, ShuttingDownGivesUpQueuedRequests) {
  valve->takes_writes = false;
  valve->reads_allowed = 0;
  const Sequence other(256, 1);
  std::vector<std::int32_t> memory(sequence.kv.size());
  const Transfer running = store.save_async({other.part(other.kv)});
  const Transfer waiting = store.save_async({other.part(other.kv)});
  const QueuedLoad load = store.load_async({sequence.part(memory)});
  store.finish_writes(0.1);
  valve->takes_writes = true;
  EXPECT_TRUE(running.done() && waiting.done() && load.done());
  EXPECT_THROW(running.wait(), Error);
  EXPECT_THROW(waiting.wait(), Error);
  EXPECT_THROW(load.wait(), Error);
  EXPECT_FALSE(store.flush());
}

TEST_F(InFolder, ClosingAStoreFinishesItsQueuedSaves) {
  const Sequence sequence(256, 0);
  const Transfer save = Store({disk()}, small_chunks()).save_async({sequence.part(sequence.kv)});
  EXPECT_TRUE(save.done());
  Store store({disk()}, small_chunks());
  EXPECT_EQ(sequence.load(store).tokens, 256);
}

TEST(Store, WritesOnlyTheRangeThatIsAsked) {
  Store store({"ram:1MiB"}, small_chunks());
  const Sequence sequence(70, 0);
  sequence.save(store);
  std::vector<std::int32_t> memory(sequence.kv.size());
  EXPECT_EQ(store.load(store.find(sequence.prefix, 69), {21, 70}, sequence.pages(memory)).tokens,
            69);
  for (std::size_t i = 0; i < memory.size(); ++i) {
    const std::size_t token = i / Sequence::kChannels % 70;
    ASSERT_EQ(memory[i], token >= 21 && token < 69 ? sequence.kv[i] : 0);
  }
}

TEST(Store, FieldsOfAKeyCannotRunTogether) {
  Store store({"ram:1MiB"}, small_chunks());
  Sequence sequence(40, 0);
  sequence.prefix.adapter = "ab";
  sequence.prefix.tenant = "c";
  sequence.prefix.media = {{20, "a picture"}};
  sequence.save(store);
  const auto found = [&](const auto& change) {
    Prefix other = sequence.prefix;
    change(other);
    return store.find(other, 40).tokens();
  };
  EXPECT_EQ(found([](Prefix& other) { other.model_name = "a copy"; }), 40);
  EXPECT_EQ(
      found([](Prefix& other) { std::tie(other.adapter, other.tenant) = std::pair("a", "bc"); }),
      0);
  EXPECT_EQ(found([](Prefix& other) { other.layout = "rank 1"; }), 0);
  EXPECT_EQ(found([](Prefix& other) { other.media = {{20, "another"}}; }), 16);
  EXPECT_EQ(found([](Prefix& other) { other.media = {{21, "a picture"}}; }), 16);
  EXPECT_EQ(found([](Prefix& other) { other.positions.assign(40, 0); }), 0);
  EXPECT_TRUE(refuses("token id -1", [&] { found([](Prefix& other) { other.tokens[3] = -1; }); }));
}

}  // namespace
}  // namespace widelane::test
