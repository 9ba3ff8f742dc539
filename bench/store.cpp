// bench_store pool PORT: raw chunks from a server on loopback, beside redis-benchmark.
// bench_store index DIR: a disk tier of 100,000 chunks, and then of a million.
#include "widelane/store.hpp"
#include "kit/program.hpp"

#include <malloc.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <iostream>
#include <numeric>
#include <random>

#include "core/clock.hpp"
#include "core/units.hpp"
#include "kit/race.hpp"

namespace widelane::bench {
namespace {

Prefix prefix_of(std::int64_t seed, std::int64_t tokens) {
  Prefix prefix{"bench"};
  prefix.tokens.assign(tokens, seed);
  return prefix;
}

PagedKv pages_of(std::vector<std::uint16_t>& values, int layers, const Shape& shape) {
  const std::size_t each = size_of(DType::kBFloat16, shape) / 2;
  values.resize(2 * each * layers, 1);
  PagedKv kv;
  for (int layer = 0; layer < layers; ++layer) {
    kv.layers.push_back({layer,
                         {&values[2 * each * layer], DType::kBFloat16, shape},
                         {&values[2 * each * layer + each], DType::kBFloat16, shape}});
  }
  return kv;
}

double rival_speed(int port, int clients) {
  const std::string command = "redis-benchmark -h 127.0.0.1 -p " + std::to_string(port) + " -c " +
                              std::to_string(clients) +
                              " -t set,get -d 4000000 -n 300 --csv | sed -n 's/^\"GET\",\"//p'";
  // NOLINTNEXTLINE(bugprone-command-processor): only numbers are put in.
  const std::unique_ptr<FILE, int (*)(FILE*)> output(popen(command.c_str(), "r"), pclose);
  std::array<char, 256> line{};
  if (!output || std::fgets(line.data(), line.size(), output.get()) == nullptr)
    throw Error("redis-benchmark did not run");
  return std::stod(line.data()) * 4e6;
}

void measure_pool(int port) {
  Store store({"valkey://127.0.0.1:" + std::to_string(port)}, {.coding = {Codec::raw()}});
  for (const auto& [name, layers, shape] :
       {std::tuple("SmolLM2-135M", 30, Shape{1, 3, 4096, 64}),
        std::tuple("Llama-3.1-8B", 32, Shape{1, 8, 4096, 128})}) {
    std::vector<std::uint16_t> saved, loaded;
    const PagedKv source = pages_of(saved, layers, shape), target = pages_of(loaded, layers, shape);
    std::ranges::generate(saved, std::mt19937(1));
    const Prefix prefix = prefix_of(layers, 4096);
    store.save(prefix, source);
    if (!store.flush()) throw Error("the server did not take the chunks");
    const Runner ours{[&] { std::ranges::fill(loaded, 0); },
                      [&] { store.load(store.find(prefix, 4096), {0, 4096}, target); },
                      [&] {
                        if (loaded != saved) throw Error("wrong KV");
                      }};
    std::vector<double> speeds, rivals;
    for (int round = 0; round < 5; ++round) {
      speeds.push_back(2.0 * static_cast<double>(saved.size()) /
                       race({ours}, 2 * saved.size()).front());
      rivals.push_back(std::max(rival_speed(port, 1), rival_speed(port, 4)));
    }
    std::ranges::sort(speeds);
    std::ranges::sort(rivals);
    const double speed = speeds[2], rival = rivals[2];
    std::cout << name << ": " << format_quantity(speed, "B/s") << ", "
              << format_number(100 * speed / rival) << "% of redis-benchmark's "
              << format_quantity(rival, "B/s") << '\n';
  }
  store.clear({.model = "bench"});
}

void measure_index(const std::string& folder) {
  constexpr std::int64_t kChunks = 128, kTokens = 16 * kChunks;
  const auto open = [&] {
    return Store({"disk:" + folder + ":8GiB"}, {.coding = {Codec::raw()}, .chunk_tokens = 16});
  };
  const auto heap = [] { return static_cast<double>(mallinfo2().uordblks + mallinfo2().hblkhd); };
  std::vector<std::uint16_t> values;
  const PagedKv kv = pages_of(values, 1, {1, 1, kTokens, 1});
  std::int64_t prefixes = 0;
  for (const std::int64_t chunks : {100'000, 1'000'000}) {
    for (Store store = open(); prefixes * kChunks < chunks; ++prefixes)
      store.save(prefix_of(prefixes, kTokens), kv);
    const double before = heap(), start = now();
    Store store = open();
    const double opening = now() - start, memory = heap() - before;
    std::mt19937 random(1);
    std::vector<double> times;
    for (int i = 0; i < 2000; ++i) {
      const Prefix prefix = prefix_of(static_cast<std::int64_t>(random()) % prefixes, kTokens);
      const double asked = now();
      if (store.find(prefix, kTokens).tokens() != kTokens) throw Error("a prefix is missing");
      times.push_back(now() - asked);
    }
    std::ranges::sort(times);
    const auto count = static_cast<double>(prefixes * kChunks);
    const auto file =
        static_cast<double>(std::filesystem::file_size(folder + "/widelane-store/index"));
    std::cout << chunks << " chunks: opens in " << format_quantity(opening, "s")
              << "; finds 128 in " << format_quantity(times[1000], "s") << "; a chunk takes "
              << format_number(memory / count) << " B of memory and " << format_number(file / count)
              << " B of the index file\n";
  }
  open().clear({.model = "bench"});
}

void run(const std::vector<std::string>& words) {
  const std::string what = words.size() == 2 ? words[0] : "";
  if (what != "pool" && what != "index")
    throw Error("usage: bench_store pool PORT, or bench_store index DIR");
  if (what == "pool") {
    measure_pool(std::stoi(words[1]));
  } else {
    measure_index(words[1]);
  }
}

}  // namespace
}  // namespace widelane::bench

int main(int argc, char** argv) {
  return widelane::bench::run_program(argc, argv, widelane::bench::run);
}
