// Made-up KV that depends on every token before it, so that a wrong chunk cannot pass for the right
// one.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <numeric>

#include "format/checksum.hpp"
#include "samples.hpp"

namespace widelane::test {

struct Sequence {
  static constexpr std::int64_t kHeads = 2;
  static constexpr std::int64_t kChannels = 32;

  Prefix prefix{"a model"};
  /// [keys and values, heads, tokens, channels]
  std::vector<std::int32_t> kv;

  /// Its first `shared` tokens are those of every other.
  Sequence(std::int64_t tokens, std::int64_t seed, std::int64_t shared = 0)
      : kv(2 * kHeads * tokens * kChannels) {
    u64 history = 0;
    for (std::int64_t token = 0; token < tokens; ++token) {
      prefix.tokens.push_back(token < shared ? token : 100'000 * (seed + 1) + token);
      history = scramble(history + prefix.tokens.back() + 1);
      for (std::int64_t i = 0; i < 2 * kHeads * kChannels; ++i) {
        kv[(i / kChannels * tokens + token) * kChannels + i % kChannels] =
            static_cast<std::int32_t>(scramble(history + i));
      }
    }
  }

  [[nodiscard]] std::int64_t size() const { return std::ssize(prefix.tokens); }

  [[nodiscard]] PagedKv pages(const std::vector<std::int32_t>& values) const {
    auto* data = const_cast<std::int32_t*>(values.data());
    const Shape shape{1, kHeads, size(), kChannels};
    return {{{0, {data, DType::kInt32, shape}, {data + values.size() / 2, DType::kInt32, shape}}}};
  }

  [[nodiscard]] PagedPrefix part(const std::vector<std::int32_t>& values) const {
    return {prefix, pages(values), {0, size()}};
  }

  void save(Store& store) const { store.save(prefix, pages(kv)); }

  /// Checks what was fetched, which it throws about if it is wrong.
  Store::Loaded load(Store& store, Recompute* recompute = nullptr) const {
    std::vector<std::int32_t> got(kv.size());
    const Store::Loaded loaded =
        store.load(store.find(prefix, size()), {0, size()}, pages(got), {}, recompute);
    for (std::size_t i = 0; i < kv.size(); ++i) {
      const auto token = static_cast<std::int64_t>(i) / kChannels % size();
      if (token >= loaded.computed && token < loaded.tokens && got[i] != kv[i])
        throw std::logic_error("wrong KV");
    }
    return loaded;
  }
};

inline StoreOptions small_chunks() {
  return {.coding = {{Codec::Kind::kRaw}}, .chunk_tokens = 16, .log = [](const std::string&) {}};
}

class InFolder : public testing::Test {
 protected:
  void SetUp() override { std::filesystem::remove_all(folder_); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  [[nodiscard]] std::string disk(const std::string& size = "64MiB") const {
    return "disk:" + folder_.string() + ":" + size;
  }
  [[nodiscard]] std::filesystem::path own() const { return folder_ / "widelane-store"; }

 private:
  std::filesystem::path folder_ = testing::TempDir() + "widelane-" + std::to_string(getpid());
};

}  // namespace widelane::test
