// A quick run of each parser on seeded mutations. fuzzer.cpp is the long one.
#include <gtest/gtest.h>

#include <optional>
#include <random>
#include <set>

#include "parsers.hpp"
#include "widelane/widelane.hpp"

namespace widelane::fuzzing {
namespace {

constexpr int kMutants = 400;

void mutate(Bytes& bytes, std::mt19937& random) {
  // Headers come first, and are small.
  const std::size_t at =
      random() % (random() % 2 == 0 ? bytes.size() : std::min<std::size_t>(bytes.size(), 128));
  switch (random() % 8) {
    case 0:
      return bytes.resize(at + 1);
    case 1:
      bytes[at] = std::byte{0xFF};
      return;
    case 2:
      bytes[at] = std::byte('0' + random() % 10);
      return;
    case 3:
      bytes[at] = bytes[random() % bytes.size()];
      return;
    default:
      bytes[at] ^= std::byte(1 << random() % 8);
  }
}

bool accepts(const Parser& parser, const Bytes& bytes) {
  try {
    parser.read(bytes);
    return true;
  } catch (const Error& error) {
    EXPECT_STRNE(error.what(), "");
    return false;
  }
}

class Fuzz : public testing::TestWithParam<std::size_t> {};
INSTANTIATE_TEST_SUITE_P(Each, Fuzz, testing::Range<std::size_t>(0, parsers().size()),
                         [](const auto& own) { return parsers()[own.param].name; });

TEST_P(Fuzz, MutantsAreReadOrRefused) {
  const Parser& parser = parsers()[GetParam()];
  std::vector<Bytes> seeds = parser.seeds();
  const auto refused = std::erase_if(seeds, [&](auto& seed) { return !accepts(parser, seed); });
  // Their golden files include damaged ones, and video, whose decoder may not be installed.
  const std::set<std::string> have_refused_seeds{"frame", "pack", "load", "packet"};
  EXPECT_TRUE(refused == 0 || have_refused_seeds.contains(parser.name)) << refused << " refused";
  if (seeds.empty() && parser.name == "packet") GTEST_SKIP() << "needs the software video module";
  ASSERT_FALSE(seeds.empty());
  std::mt19937 random(1);
  int changed_and_read = 0;
  for (int i = 0; i < kMutants; ++i) {
    const Bytes& seed = seeds[i % seeds.size()];
    Bytes mutant = seed;
    parser.repair(mutant);
    ASSERT_EQ(mutant, seed) << "a repair spoils seed " << i;
    for (int count = i % 3; count >= 0; --count) mutate(mutant, random);
    parser.repair(mutant);
    changed_and_read += accepts(parser, mutant) && mutant != seed ? 1 : 0;
  }
  EXPECT_GT(changed_and_read, 0) << "no mutant got past the checksums";
}

// What libFuzzer has kept in WIDELANE_CORPUS, or else seeded mutants.
std::vector<Bytes> inputs_for(const Parser& parser) {
  std::vector<Bytes> inputs;
  if (const char* corpus = std::getenv("WIDELANE_CORPUS")) {
    for (const auto& file :
         std::filesystem::directory_iterator(std::filesystem::path(corpus) / parser.name))
      inputs.push_back(contents_of(file));
    return inputs;
  }
  const std::vector<Bytes> seeds = parser.seeds();
  std::mt19937 random(2);
  for (int i = 0; i < kMutants; ++i) {
    mutate(inputs.emplace_back(seeds[i % seeds.size()]), random);
    parser.repair(inputs.back());
  }
  return inputs;
}

// The driver decodes those, and by the standard's rules a damaged stream has no one result.
bool is_video(const Bytes& bytes) {
  try {
    return Frame::view(bytes).info().codec.kind == Codec::Kind::kVideo;
  } catch (const Error&) {
    return false;
  }
}

TEST(FuzzOnGpu, ItsDecodersAgreeWithTheCpus) {
  if (gpu_count() == 0) GTEST_SKIP() << "needs a GPU";
  for (const Parser& parser : parsers()) {
    if (!parser.decode) continue;
    int counts[2] = {};
    for (const Bytes& input : inputs_for(parser)) {
      if (is_video(input)) continue;
      const auto result_on = [&](Device device) -> std::optional<Bytes> {
        try {
          return parser.decode(input, device);
        } catch (const Error&) {
          return std::nullopt;
        }
      };
      const std::optional<Bytes> wanted = result_on(Device::cpu());
      EXPECT_TRUE(result_on(Device::cuda()) == wanted)
          << parser.name << " of " << input.size() << " bytes";
      ++counts[wanted ? 0 : 1];
    }
    std::cout << parser.name << ": " << counts[0] << " decoded, " << counts[1] << " refused\n";
    EXPECT_GT(std::min(counts[0], counts[1]), 0);
  }
}

}  // namespace
}  // namespace widelane::fuzzing
