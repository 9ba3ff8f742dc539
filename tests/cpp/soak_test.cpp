// The link and the store under mixed load from eight threads, with every result checked.
// WIDELANE_SOAK_SECONDS lengthens the run, and WIDELANE_SOAK_POOL adds a pool, which it clears.
#include <fstream>
#include <thread>

#include "link/tuning.hpp"
#include "sequences.hpp"

namespace widelane::test {
namespace {

constexpr unsigned kThreads = 8;

class Soak : public InFolder {
 protected:
  struct Case {
    Sample sample;
    Codec codec;
    Bytes restored;
  };

  void run(Device device) {
    std::vector<std::string> tiers{"ram:200KiB", disk("600KiB")};
    if (const char* pool = std::getenv("WIDELANE_SOAK_POOL")) tiers.emplace_back(pool);
    Store store(tiers, small_chunks());
    for (const char* spec : {"raw", "lossless", "fixed:4", "bounded:0.01"}) {
      for (const std::int64_t rows : {3, 700, 9000}) {
        const Sample sample = make_sample(DType::kBFloat16, {rows, 128});
        const Codec codec = Codec::parse(spec);
        cases_.push_back({sample, codec, decode_on(device, encode_on(device, sample, codec))});
      }
    }
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    for (unsigned seed = 0; seed < kThreads; ++seed) {
      threads.emplace_back([&, seed](const std::stop_token& stop) {
        std::mt19937 random(seed);
        for (int i = 0; i < 60 || !stop.stop_requested(); ++i) step(store, device, random);
      });
    }
    const char* given = std::getenv("WIDELANE_SOAK_SECONDS");
    for (int tenth = 0; given != nullptr && tenth < 10; ++tenth) {
      std::this_thread::sleep_for(std::chrono::duration<double>(std::stod(given) / 10));
      std::cout << tokens_ << " tokens loaded, " << resident_mebibytes() << " MiB resident" << "\n"
                << std::flush;
    }
    threads.clear();
    EXPECT_GT(tokens_, 4000);
    EXPECT_TRUE(store.flush());
  }

 private:
  void step(Store& store, Device device, std::mt19937& random) {
    const Sequence sequence(1 + random() % 100, random() % 12, 20);
    if (random() % 2 == 0) sequence.save(store);
    tokens_ += sequence.load(store).tokens;
    if (random() % 100 == 0) random() % 2 == 0 ? store.clear() : store.verify();
    const Case& own = cases_[random() % cases_.size()];
    if (random() % 4 > 0) return;
    EXPECT_TRUE(carry(own, device, random() % 4) == own.restored) << own.codec.spec();
  }

  // Through a frame on the host or on the device, or by a move that waits or does not.
  static Bytes carry(const Case& own, Device device, unsigned route) {
    const Buffer source(device, own.sample.bytes);
    const Buffer target(device, own.sample.bytes.size());
    const TensorView from = source.like(own.sample.view());
    if (route < 2) {
      decode(encode(from, own.codec, route == 0 ? Device::cpu() : device), target.like(from));
    } else {
      move(from, target.like(from), {.codec = own.codec, .non_blocking = route == 3});
      synchronize();
    }
    return target.read();
  }

  std::vector<Case> cases_;
  std::atomic<std::int64_t> tokens_ = 0;
};

TEST_F(Soak, OnTheCpu) { run(Device::cpu()); }

TEST_F(Soak, WithAGpu) {
  if (gpu_count() == 0) GTEST_SKIP() << "needs a GPU";
  link_tuning = {.least_segment = 128 << 10,
                 .least_warp_segment = 128 << 10,
                 .depth = 1 << 20,
                 .direct_write = 256 << 10,
                 .direct_read = 256 << 10};
  run(Device::cuda());
  link_tuning = {};
}

}  // namespace
}  // namespace widelane::test
