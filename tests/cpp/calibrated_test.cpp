// The calibrated codec through its C++ interface. The golden profiles have a group for each of two
// heads over layers 0 and 1, and a golden frame supplies values that suit them.
#include <algorithm>
#include <cmath>
#include <fstream>
#include <future>
#include <iterator>
#include <numeric>

#include "codec/calibrated/basis.hpp"
#include "codec/calibrated/residence.hpp"
#include "codec/fixed/arithmetic.hpp"
#include "core/inside.hpp"
#include "format/checksum.hpp"
#include "format/kv_frame.hpp"
#include "format/profile.hpp"
#include "link/tuning.hpp"
#include "samples.hpp"

namespace widelane::test {
namespace {

constexpr std::int64_t kHeads = 2;
constexpr std::int64_t kSize = 16;
constexpr std::int64_t kPlanes = 4;
constexpr std::int64_t kTokens = 1500;
constexpr std::int64_t kRow = kHeads * kSize;
constexpr std::int64_t kPlane = kTokens * kRow;

const Profile& profile() {
  static const Profile loaded = Profile::load("tests/golden/kv/v2.profile");
  return loaded;
}

const Profile& released_profile() {
  static const Profile loaded = Profile::load("tests/golden/kv/v1.profile");
  return loaded;
}

Codec at(double bits) { return {.kind = Codec::Kind::kCalibrated, .rate = bits}; }

/// Floats in the order [planes, tokens, heads, size], so that the codec sees them through strides.
class Cache {
 public:
  /// `skew` floats come first, which can spoil the alignment.
  Cache(Device device, const std::vector<float>& values, std::int64_t skew = 0)
      : device_(device),
        tokens_(std::ssize(values) / (kPlanes * kHeads * kSize)),
        skew_(skew),
        memory_(device, (values.size() + skew + 1) * sizeof(float)) {
    std::vector<float> skewed(skew);
    skewed.insert(skewed.end(), values.begin(), values.end());
    if (!skewed.empty()) memory_.write(std::as_bytes(std::span(skewed)));
  }

  [[nodiscard]] std::vector<KvLayer> layers(int first_head = 0, std::int64_t heads = kHeads) const {
    const auto plane = [&](int number) {
      return TensorView{reinterpret_cast<float*>(memory_.data()) + skew_ +
                            (number * tokens_ * kHeads + first_head) * kSize,
                        DType::kFloat32,
                        {heads, tokens_, kSize},
                        device_,
                        {kSize, kHeads * kSize, 1}};
    };
    return {{0, plane(0), plane(1), first_head}, {1, plane(2), plane(3), first_head}};
  }
  [[nodiscard]] std::vector<float> values() const {
    const std::vector<float> all = to_floats(DType::kFloat32, memory_.read());
    return {all.begin() + skew_, all.end() - 1};
  }

 private:
  Device device_;
  std::int64_t tokens_;
  std::int64_t skew_;
  Buffer memory_;
};

std::vector<float> zeros(std::int64_t tokens) {
  return std::vector<float>(kPlanes * tokens * kHeads * kSize);
}

std::vector<float> restore(Device device, const KvFrame& frame, std::int64_t skew = 0) {
  const Cache cache(device, zeros(frame.tokens()), skew);
  const bool is_released = frame.profile() == released_profile().fingerprint();
  decode_kv(is_released ? released_profile() : profile(), frame, cache.layers());
  return cache.values();
}

/// The golden tokens in order, and then at random from those that are no sinks.
struct Text {
  std::vector<std::int64_t> ids, positions;
  std::vector<float> values = zeros(kTokens);

  Text() {
    std::ifstream file("tests/golden/kv/v1-calibrated-7.dump", std::ios::binary);
    const std::string dump(std::istreambuf_iterator<char>(file), {});
    const std::size_t start = dump.find("WLNK");
    const KvFrame frame = KvFrame::view(
        std::as_bytes(std::span(dump)).subspan(start, dump.find("WLNK", start + 1) - start));
    const std::vector<float> golden = restore(Device::cpu(), frame);
    std::mt19937 random(1);
    for (std::int64_t token = 0; token < kTokens; ++token) {
      const std::int64_t from = token < frame.tokens() ? token : 10 + random() % 14;
      ids.push_back(Inside::of(frame).header.ids[from]);
      positions.push_back(from);
      for (std::int64_t plane = 0; plane < kPlanes; ++plane) {
        std::copy_n(&golden[(plane * frame.tokens() + from) * kRow], kRow,
                    &values[(plane * kTokens + token) * kRow]);
      }
    }
    // So short a text is further from the profile's prediction than the calibration's was.
    stretch(0.5F);
  }

  /// Scales the part of the values that the ids do not predict. The coarsest frame holds little
  /// else than that prediction.
  void stretch(float factor) {
    const std::vector<float> predicted = restore(Device::cpu(), encode(Device::cpu(), 0.1));
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = predicted[i] + factor * (values[i] - predicted[i]);
    }
  }

  [[nodiscard]] KvFrame encode(Device device, double bits, std::int64_t skew = 0,
                               const Profile& with = profile()) const {
    return encode_kv(with, at(bits), Cache(device, values, skew).layers(), {ids, positions});
  }
};

double distance(const std::vector<float>& a, const std::vector<float>& b) {
  double squares = 0;
  for (std::size_t i = 0; i < a.size(); ++i) squares += std::pow(a[i] - b[i], 2);
  return std::sqrt(squares);
}

Bytes copy_of(const KvFrame& frame) { return {frame.bytes().begin(), frame.bytes().end()}; }

/// Makes every checksum right for the bytes as they now are.
void reseal(Bytes& bytes, const KvFrame::State& original) {
  const u64 covered = original.layout.header_bytes - sizeof(u64);
  const u64 seed = checksum(std::span(bytes).first(covered));
  store(&bytes[covered], seed);
  for (u32 i = 0; i <= original.layout.outlier_chunk(); ++i) {
    const auto chunk = std::span(bytes).subspan(original.start_of(i), original.chunk(i).size());
    store(&bytes[original.layout.entry_at(i) + sizeof(u64)], checksum(chunk, seed, i));
  }
}

class Calibrated : public Everywhere {
 protected:
  void TearDown() override {
    link_tuning = {};
    Everywhere::TearDown();
  }

  Text text_;
};

TEST_P(Calibrated, MoreBitsGiveLessErrorAndEveryPlaceReadsTheFrame) {
  double last_error = 2;
  std::size_t last_size = 0;
  for (const double bits : {0.5, 2.0, 4.0, 6.0}) {
    const KvFrame frame = text_.encode(device(), bits);
    const std::vector<float> restored = restore(device(), frame);
    const double error = relative_error(restored, text_.values);
    EXPECT_LT(error, last_error / 2) << bits;
    EXPECT_GT(frame.bytes().size(), last_size);
    EXPECT_LT(relative_error(restored, on_baseline([&] { return restore(Device::cpu(), frame); })),
              1e-3);
    last_error = error;
    last_size = frame.bytes().size();
  }
}

TEST_P(Calibrated, ALoneLargeCoefficientEscapesItsTable) {
  // A coarse frame leaves each token with only a few that are not zero.
  text_.values = restore(Device::cpu(), text_.encode(Device::cpu(), 0.3));
  for (const double bits : {0.5, 1.0, 2.0, 3.0})
    EXPECT_LT(relative_error(restore(device(), text_.encode(device(), bits)), text_.values), 0.5);
}

TEST_P(Calibrated, NeitherAlignmentNorSectionsChangeTheResult) {
  const KvFrame frame = text_.encode(device(), 3);
  const std::vector<float> restored = restore(device(), frame);
  link_tuning.kv_section = 1;
  EXPECT_LT(relative_error(restore(device(), frame, 1), restored), 1e-3);
  EXPECT_LT(relative_error(restore(device(), text_.encode(device(), 3, 1)), restored), 5e-3);
}

TEST_P(Calibrated, ARankCodesAndRestoresOnlyItsOwnHeads) {
  const Cache source(device(), text_.values);
  const KvFrame whole = text_.encode(device(), 3);
  const KvFrame second =
      encode_kv(profile(), at(3), source.layers(1, 1), {text_.ids, text_.positions});
  std::vector<float> expected = restore(device(), whole);
  for (std::size_t i = 0; i < expected.size(); i += kHeads * kSize)
    std::fill_n(&expected[i], kSize, 0);
  for (const KvFrame& frame : {whole, second}) {
    const Cache target(device(), zeros(kTokens));
    decode_kv(profile(), frame, target.layers(1, 1));
    EXPECT_EQ(target.values(), expected);
  }
  EXPECT_TRUE(refuses("does not hold head 0", [&] { restore(device(), second); }));
}

TEST_P(Calibrated, TheModelOfImportanceSetsEachTokensStep) {
  const auto error_with = [&](float constant) {
    Bytes bytes(profile().bytes().begin(), profile().bytes().end());
    for (const ProfileGroup& group : read_profile(bytes).groups) {
      for (const float& weight : group.importance) {
        store(&bytes[reinterpret_cast<const std::byte*>(&weight) - bytes.data()],
              &weight == group.importance.data() ? constant : 0.0F);
      }
    }
    const std::size_t covered = bytes.size() - sizeof(u64);
    store(&bytes[covered], checksum(std::span(bytes).first(covered)));
    const Profile changed(bytes);
    const Cache target(device(), zeros(kTokens));
    decode_kv(changed, text_.encode(device(), 3, 0, changed), target.layers());
    return distance(target.values(), text_.values);
  };
  EXPECT_NEAR(error_with(0) / error_with(1), 2, 0.3);
}

TEST_P(Calibrated, AnEmphasisThatOverflowsLeavesTheValuesToFixed) {
  Bytes bytes(profile().bytes().begin(), profile().bytes().end());
  const ProfileContents contents = read_profile(bytes);
  for (const float& emphasis : contents.emphasis)
    store(&bytes[reinterpret_cast<const std::byte*>(&emphasis) - bytes.data()], 1e30F);
  const std::size_t covered = bytes.size() - sizeof(u64);
  store(&bytes[covered], checksum(std::span(bytes).first(covered)));
  const Profile extreme(bytes);
  const Cache source(device(), text_.values);
  const Cache target(device(), zeros(kTokens));
  decode_kv(extreme, encode_kv(extreme, at(2), source.layers(), {text_.ids, text_.positions}),
            target.layers());
  EXPECT_LT(relative_error(target.values(), text_.values), 0.01);
}

TEST_P(Calibrated, ValuesThatNoCalibrationSawGoByFixed) {
  // Twice the text fills more than one of the frames that carry such values.
  for (std::int64_t plane = kPlanes; plane-- > 0;) {
    const std::vector again(&text_.values[plane * kPlane], &text_.values[plane * kPlane] + kPlane);
    text_.values.insert(text_.values.begin() + plane * kPlane, again.begin(), again.end());
  }
  for (std::vector<std::int64_t>* list : {&text_.ids, &text_.positions}) {
    const std::vector again = *list;
    list->insert(list->end(), again.begin(), again.end());
  }
  for (float& value : text_.values) value *= 1e6F;
  link_tuning.kv_section = 1;
  const KvFrame frame = text_.encode(device(), 0.5);
  const std::vector<float> restored = restore(device(), frame);
  EXPECT_LT(relative_error(restored, text_.values), 0.01);
  EXPECT_LT(8 * frame.bytes().size(), 10 * restored.size());
  EXPECT_EQ(restored, restore(Device::cpu(), frame));

  const Cache second(device(), zeros(2 * kTokens));
  decode_kv(profile(), frame, second.layers(1, 1));
  EXPECT_EQ(second.values().back(), restored.back());

  text_.values[77 * kRow] = INFINITY;
  EXPECT_TRUE(
      std::ranges::equal(std::span<const float>(restore(device(), text_.encode(device(), 0.5)))
                             .subspan(77 * kRow, kRow),
                         std::span(text_.values).subspan(77 * kRow, kRow)));
}

/// Adds `steps` steps of `frame`, with a random sign, to the first group's weakest component of
/// some tokens.
void add_to_weakest(Text& text, const Profile& with, const KvFrame& frame, float steps,
                    std::span<const std::int64_t> tokens) {
  const ProfileContents& contents = Inside::of(with).contents;
  const ProfileGroup& group = contents.groups[0];
  const std::vector<u16> basis =
      calibrated::expand_basis(group, contents.features, group.components());
  const auto weakest = std::span(basis).last(group.values() + contents.features);
  std::mt19937 random(3);
  for (const std::int64_t token : tokens) {
    const float size =
        (random() % 2 == 0 ? steps : -steps) * Inside::of(frame).header.step * group.gain;
    for (u32 i = 0; i < group.values(); ++i) {
      const float change = size * fixed::Float16::widen(weakest[i]) * group.scale[i];
      const u32 plane = i / kSize, channel = i % kSize, pair = channel % (kSize / 2);
      const float angle = plane % 2 != 0 ? 0
                                         : static_cast<float>(text.positions[token]) *
                                               group.frequencies[plane / 2 * kSize / 2 + pair];
      float* head = &text.values[plane * kPlane + token * kRow];
      head[channel] += change * std::cos(angle);
      head[channel ^ kSize / 2] += change * std::sin(channel == pair ? angle : -angle);
    }
  }
}

TEST_P(Calibrated, ComponentsThatAreUsuallyDroppedAreCodedWhenTheTextUsesThem) {
  std::vector<std::int64_t> all(kTokens);
  std::iota(all.begin(), all.end(), 0);
  for (const Profile& with : {profile(), released_profile()}) {
    Text text;
    const KvFrame usual = text.encode(device(), 0.5, 0, with);
    ASSERT_EQ(Inside::of(usual).header.groups[0].rank, 32);
    add_to_weakest(text, with, usual, 6, all);
    link_tuning.kv_section = 1;
    const KvFrame frame = text.encode(device(), 0.5, 0, with);
    const KvHeader& header = Inside::of(frame).header;
    EXPECT_EQ(header.groups[0].rank, 64);
    EXPECT_EQ(header.groups[1].rank, 32);
    EXPECT_LT(distance(restore(device(), frame), text.values),
              1.3 * distance(restore(device(), usual), text_.values));
    EXPECT_LT(frame.bytes().size(), 2 * usual.bytes().size());
  }
}

TEST_P(Calibrated, OneTokenThatLosesMuchIsKeptExactlyAndCostsNoOtherAnything) {
  const KvFrame usual = text_.encode(device(), 0.5);
  const std::int64_t odd[] = {700};
  add_to_weakest(text_, profile(), usual, 40, odd);
  const KvFrame frame = text_.encode(device(), 0.5);
  std::vector<float> expected = restore(device(), usual);
  for (std::int64_t at = odd[0] * kRow; at < kPlanes * kPlane; at += kPlane) {
    std::copy_n(&text_.values[at], kRow, &expected[at]);
  }
  EXPECT_EQ(restore(device(), frame), expected);
}

TEST_P(Calibrated, TextFarFromTheCalibrationGetsMoreBitsAndLessError) {
  for (const Profile& with : {profile(), released_profile()}) {
    Text text;
    const KvFrame usual = text.encode(device(), 2, 0, with);
    text.stretch(3);
    const KvFrame frame = text.encode(device(), 2, 0, with);
    EXPECT_EQ(Inside::of(frame).header.step, Inside::of(usual).header.step / 2);
    EXPECT_LT(distance(restore(device(), frame), text.values),
              distance(restore(device(), usual), text_.values));
  }
}

TEST_P(Calibrated, TheVideoLaneCarriesTheSameTransform) {
  if (video_decoder_of(Device::cpu()).name.empty())
    GTEST_SKIP() << "needs the software video module";
  const auto encode_at = [&](const char* spec) {
    return encode_kv(profile(), Codec::parse(spec), Cache(device(), text_.values).layers(),
                     {text_.ids, text_.positions});
  };
  const KvFrame fine = encode_at("video:0");
  const KvFrame coarse = encode_at("video:12");
  const std::vector<float> restored = restore(device(), fine);
  EXPECT_LT(coarse.bytes().size(), fine.bytes().size());
  EXPECT_LT(relative_error(restored, text_.values),
            0.7 * relative_error(restore(device(), coarse), text_.values));
  EXPECT_LT(relative_error(restored, restore(Device::cpu(), fine)), 1e-3);

  Bytes damaged(fine.bytes().begin(), fine.bytes().end());
  damaged[Inside::of(fine).start_of(1) - 99] ^= std::byte{1};
  const Cache target(device(), zeros(kTokens));
  EXPECT_TRUE(refuses<FormatError>(
      "checksum", [&] { decode_kv(profile(), KvFrame::view(damaged), target.layers()); }));
  EXPECT_TRUE(std::isnan(target.values()[100 * kHeads * kSize]));
  EXPECT_TRUE(refuses("only calibrated and video", [&] { encode_at("fixed:4"); }));
}

TEST_P(Calibrated, TakesNoTokens) {
  const KvFrame frame = encode_kv(profile(), at(2), Cache(device(), {}).layers(), {});
  EXPECT_EQ(frame.tokens(), 0);
  EXPECT_EQ(frame.profile(), profile().fingerprint());
  EXPECT_TRUE(restore(device(), frame).empty());
}

TEST_P(Calibrated, ThreadsShareAProfileWhileItGrowsOnTheDevice) {
  const Profile fresh(Bytes(profile().bytes().begin(), profile().bytes().end()));
  const Cache source(device(), text_.values);
  std::vector<std::future<KvFrame>> frames;
  for (int bits = 1; bits <= 4; ++bits) {
    frames.push_back(std::async(std::launch::async, [&, bits] {
      return encode_kv(fresh, at(bits), source.layers(), {text_.ids, text_.positions});
    }));
  }
  for (int bits = 1; bits <= 4; ++bits) {
    const Bytes found = copy_of(frames[bits - 1].get());
    EXPECT_EQ(found, copy_of(text_.encode(device(), bits)));
  }
  EXPECT_GT(fresh.resident_bytes(device()), 0);
}

TEST_P(Calibrated, ADamagedChunkIsReportedAndItsTokensAreNan) {
  const KvFrame frame = text_.encode(device(), 3);
  Bytes bytes = copy_of(frame);
  bytes[Inside::of(frame).start_of(1) + 700] ^= std::byte{4};
  const Cache target(device(), zeros(kTokens));
  EXPECT_TRUE(refuses<FormatError>(
      "checksum", [&] { decode_kv(profile(), KvFrame::view(bytes), target.layers()); }));
  const std::int64_t span = Inside::of(frame).header.groups[0].chunk_tokens;
  EXPECT_EQ(std::ranges::count_if(target.values(), [](float value) { return std::isnan(value); }),
            std::min(span, kTokens - span) * kPlanes * kSize);
}

TEST_P(Calibrated, AnyBytesWithSoundChecksumsGiveACacheOrAnError) {
  const KvFrame frame = text_.encode(device(), 5);
  const KvFrame::State& parts = Inside::of(frame);
  const Cache target(device(), zeros(kTokens));
  std::mt19937 random(2);
  int refused = 0;
  for (int round = 0; round < 400; ++round) {
    Bytes bytes = copy_of(frame);
    const u64 starts[] = {0, parts.layout.entry_at(0), parts.start_of(random() % 4),
                          parts.start_of(parts.layout.outlier_chunk())};
    const u64 at = round % 2 == 0 ? starts[random() % 4] + random() % 64 : random() % bytes.size();
    bytes[at] ^= static_cast<std::byte>(1 + random() % 255);
    reseal(bytes, parts);
    try {
      decode_kv(profile(), KvFrame::view(bytes), target.layers());
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 200);
  EXPECT_LT(relative_error(restore(device(), frame), text_.values), 0.05);
}

TEST_P(Calibrated, NamesWhatDoesNotFit) {
  const Cache cache(device(), text_.values);
  const KvTokens tokens{text_.ids, text_.positions};
  const auto refused = [&](const char* words, const std::vector<KvLayer>& layers,
                           const KvTokens& given, double bits = 2) {
    return refuses(words, [&] { encode_kv(profile(), at(bits), layers, given); });
  };
  std::vector<KvLayer> layers = cache.layers();
  EXPECT_TRUE(refused("parallel layout", {layers[0]}, tokens));
  EXPECT_TRUE(refused("given twice", {layers[0], layers[0]}, tokens));
  EXPECT_TRUE(refused("no layers", {}, tokens));
  EXPECT_TRUE(refused("token id for each", layers, {{}, text_.positions}));
  EXPECT_TRUE(refused("position for each", layers, {text_.ids, {}}));
  EXPECT_TRUE(refused("0.1 to 8", layers, tokens, NAN));
  const KvFrame frame = text_.encode(device(), 2);
  EXPECT_TRUE(refuses("holds 1500 tokens",
                      [&] { decode_kv(profile(), frame, Cache(device(), zeros(7)).layers()); }));
  Bytes foreign = copy_of(frame);
  foreign[8] ^= std::byte{1};
  reseal(foreign, Inside::of(frame));
  EXPECT_TRUE(refuses("needs the profile", [&] { restore(device(), KvFrame::view(foreign)); }));
  text_.ids[5] = 64;
  EXPECT_TRUE(refused("token id 64", layers, tokens));
  for (KvLayer& layer : layers) layer.keys.shape[2] = layer.values.shape[2] = 8;
  EXPECT_TRUE(refused("another model", layers, tokens));
}

WL_RUN_EVERYWHERE(Calibrated);

}  // namespace
}  // namespace widelane::test
