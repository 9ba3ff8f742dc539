#include <algorithm>
#include <cmath>
#include <numeric>

#include "link/float8_widening.hpp"
#include "link/tuning.hpp"
#include "samples.hpp"

namespace widelane::test {
namespace {

constexpr std::int64_t kLayers = 3, kBlocks = 12, kHeads = 2, kTokens = 16, kChannels = 128;
const Shape kSizes{kLayers, 2, kBlocks, kHeads, kTokens, kChannels};
using Order = std::array<int, 6>;

// The axes of kSizes from the outermost. vLLM's back ends for GPUs keep a token's keys and values
// side by side, by token or by head, and may put the layers inside the blocks. Then come keys apart
// from values, and channels apart from each other, as on the CPU.
constexpr std::array kOrders{Order{0, 2, 4, 3, 1, 5}, Order{0, 2, 3, 4, 1, 5},
                             Order{2, 0, 3, 4, 1, 5}, Order{0, 1, 2, 4, 3, 5},
                             Order{0, 2, 1, 3, 4, 5}, Order{0, 2, 3, 1, 5, 4}};

struct Pool {
  Pool(DType type, const Order& order, Device place, const Bytes& values)
      : dtype(type), device(place), memory(place, values) {
    for (std::int64_t stride = 1, i = 5; i >= 0; stride *= kSizes[order[i--]])
      strides[order[i]] = stride;
  }

  [[nodiscard]] PagedKv pages(const Shape& blocks) const {
    PagedKv kv{{}, blocks};
    const auto view = [&](int layer, int half) {
      return TensorView{memory.data() + (layer * strides[0] + half * strides[1]) * size_of(dtype),
                        dtype,
                        {kSizes.begin() + 2, kSizes.end()},
                        device,
                        {strides.begin() + 2, strides.end()}};
    };
    for (int layer = 0; layer < kLayers; ++layer)
      kv.layers.push_back({layer, view(layer, 0), view(layer, 1)});
    return kv;
  }

  /// Calls `visit` with the offset of each value of these tokens, in the order of a dense cache.
  template <class Visit>
  void for_each(const Shape& blocks, TokenRange range, const Visit& visit) const {
    for (std::int64_t plane = 0; plane < kLayers * 2 * kHeads; ++plane) {
      for (std::int64_t token = range.first; token < range.last; ++token) {
        const Shape at{plane / (2 * kHeads), plane / kHeads % 2, blocks[token / kTokens],
                       plane % kHeads, token % kTokens};
        const auto row = std::inner_product(at.begin(), at.end(), strides.begin(), std::int64_t{0});
        for (std::int64_t channel = 0; channel < kChannels; ++channel)
          visit((row + channel * strides[5]) * size_of(dtype));
      }
    }
  }

  [[nodiscard]] Bytes dense(const Shape& blocks, TokenRange range) const {
    const Bytes all = memory.read();
    Bytes values;
    for_each(blocks, range, [&](std::size_t at) {
      values.insert(values.end(), &all[at], &all[at] + size_of(dtype));
    });
    return values;
  }

  DType dtype;
  Device device;
  Buffer memory;
  Shape strides = Shape(6);
};

class Pages : public Everywhere {
 protected:
  void TearDown() override {
    link_tuning = {};
    Everywhere::TearDown();
  }
};
WL_RUN_EVERYWHERE(Pages);

const Shape kFrom{7, 2, 3, 4, 11, 0};
const Shape kTo{5, 6, 1, 10, 9, 8};

TEST_P(Pages, AreCodedAsTheDenseCacheIsAndLandOnlyInTheirBlocks) {
  const Sample sample = make_sample(DType::kBFloat16, kSizes);
  for (const char* spec : {"raw", "lossless", "fixed:4"}) {
    for (std::size_t i = 0; i < 2 * kOrders.size(); ++i) {
      link_tuning = {};
      if (i >= kOrders.size())
        link_tuning = {.least_segment = 1,
                       .least_warp_segment = 1,
                       .depth = 200 << 10,
                       .most_window = 100 << 10};
      for (const TokenRange range :
           {TokenRange{0, 96}, TokenRange{5, 83}, TokenRange{16, 64}, TokenRange{17, 18}}) {
        const PagedCoding coding{Codec::parse(spec)};
        const Pool source(sample.dtype, kOrders[i % kOrders.size()], device(), sample.bytes);
        const PagedFrames frames = encode_pages(source.pages(kFrom), range, coding);
        ASSERT_EQ(frames.size(), 1);
        const Sample dense{sample.dtype,
                           {2 * kLayers, kHeads, range.size(), kChannels},
                           source.dense(kFrom, range)};
        const Bytes frame = encode_on(device(), dense, coding.codec);
        ASSERT_EQ(bytes_of(std::get<Frame>(frames[0])), frame);

        const Pool target(sample.dtype, kOrders[(i + 1) % kOrders.size()], device(),
                          Bytes(sample.bytes.size()));
        decode_pages(frames, range, coding, target.pages(kTo));
        ASSERT_EQ(target.dense(kTo, range), decode_on(device(), frame));
        Bytes rest = target.memory.read();
        target.for_each(kTo, range, [&](std::size_t at) { rest[at] = rest[at + 1] = {}; });
        ASSERT_EQ(rest, Bytes(rest.size()));
      }
    }
  }
}

TEST_P(Pages, TakeOnlyWhatIsWantedAndNothingDamagedFromWindows) {
  link_tuning = {.depth = 80 << 10, .most_window = 40 << 10};
  const Sample sample = make_sample(DType::kBFloat16, kSizes);
  const Pool source(sample.dtype, kOrders[0], device(), sample.bytes);
  const Pool target(sample.dtype, kOrders[1], device(), Bytes(sample.bytes.size()));
  const PagedFrames frames = encode_pages(source.pages(kFrom), {3, 96}, {});
  decode_pages(frames, {3, 96}, {}, target.pages({5, 6, 1}), TokenRange{20, 41});
  EXPECT_EQ(target.dense(kTo, {20, 41}), source.dense(kFrom, {20, 41}));
  for (const TokenRange rest : {TokenRange{0, 20}, TokenRange{41, 96}})
    EXPECT_EQ(target.dense(kTo, rest), Bytes(source.dense(kFrom, rest).size()));

  Bytes frame = bytes_of(std::get<Frame>(frames[0]));
  frame[frame.size() / 2] ^= std::byte{1};
  EXPECT_THROW(decode_pages({Frame::view(frame)}, {3, 96}, {}, target.pages(kTo)), FormatError);
  const Bytes found = target.dense(kTo, {3, 96}), right = source.dense(kFrom, {3, 96});
  for (std::size_t i = 0; i < found.size(); ++i)
    ASSERT_TRUE(found[i] == right[i] || found[i] == std::byte{}) << i;
}

TEST_P(Pages, CanBeQueuedUnderEveryKindOfCodec) {
  const Sample sample = make_sample(DType::kBFloat16, kSizes);
  const Pool target(sample.dtype, kOrders[1], device(), Bytes(sample.bytes.size()));
  for (const Codec& codec : {Codec::raw(), Codec::lossless(), Codec::parse("fixed:4"),
                             Codec::parse("fixed:4", 1), Codec::parse("bounded:0.1")}) {
    const Pool source(sample.dtype, kOrders[0], device(), sample.bytes);
    const Sample dense{
        sample.dtype, {2 * kLayers, kHeads, 78, kChannels}, source.dense(kFrom, {5, 83})};
    const Transfer encoding = encode_async(source.pages(kFrom), {5, 83}, {codec});
    source.memory.write(Bytes(sample.bytes.size()));
    const Bytes frame = encode_on(device(), dense, codec);
    ASSERT_EQ(bytes_of(encoding.frame()), frame) << codec.spec();
    decode_async(encoding.result(), {5, 83}, {codec}, target.pages(kTo)).wait();
    EXPECT_EQ(target.dense(kTo, {5, 83}), decode_on(device(), frame)) << codec.spec();
  }
}

TEST_P(Pages, RefuseARangeThatStartsBeforeTheirBlocks) {
  const Sample sample = make_sample(DType::kBFloat16, kSizes);
  const Pool pool(sample.dtype, kOrders[0], device(), sample.bytes);
  const PagedFrames frames = encode_pages(pool.pages(kFrom), {0, 64}, {});
  EXPECT_TRUE(refuses("starts before 0", [&] {
    decode_pages(frames, {-32, 32}, {}, pool.pages(kTo), TokenRange{0, 32});
  }));
}

TEST_P(Pages, ThatAreFp8OrMarkedExactStayLossless) {
  for (const DType dtype : {DType::kFloat8E4M3, DType::kUInt8, DType::kBFloat16}) {
    const Sample sample = make_sample(dtype, kSizes, Pattern::kRandomBytes);
    const Pool source(dtype, kOrders[0], device(), sample.bytes);
    const Pool target(dtype, kOrders[1], device(), Bytes(sample.bytes.size()));
    PagedKv from = source.pages(kFrom), to = target.pages(kTo);
    for (int layer = 0; layer < kLayers; ++layer)
      from.layers[layer].is_exact = to.layers[layer].is_exact = dtype == DType::kBFloat16;
    const PagedCoding coding{Codec::parse("fixed:2")};
    decode_pages(encode_pages(from, {0, 90}, coding), {0, 90}, coding, to);
    EXPECT_EQ(target.dense(kTo, {0, 90}), source.dense(kFrom, {0, 90}));
  }
}

TEST_P(Pages, FollowTheirGroupsTableAndSkipFreedBlocks) {
  const Sample sample = make_sample(DType::kBFloat16, kSizes);
  const Pool source(sample.dtype, kOrders[0], device(), sample.bytes);
  const PagedFrames frames = encode_pages(source.pages(kFrom), {20, 90}, {});

  // The last layer has a table of its own, and takes each two blocks for one of 32 tokens.
  const Pool target(sample.dtype, kOrders[0], device(), Bytes(sample.bytes.size()));
  PagedKv kv = target.pages(kTo);
  PagedLayer& last = kv.layers.back();
  last.group = 1;
  for (TensorView* pool : {&last.keys, &last.values}) {
    pool->shape = {kBlocks / 2, kHeads, 2 * kTokens, kChannels};
    pool->strides[0] *= 2;
  }
  kv.more_blocks = {{0, 4, 2}};
  kv.null_block = 0;
  decode_pages(frames, {20, 90}, {}, kv);

  const auto layer = [](const Bytes& all, std::int64_t number) {
    const std::int64_t size = std::ssize(all) / kLayers;
    return Bytes(all.begin() + number * size, all.begin() + (number + 1) * size);
  };
  const Shape halves{0, 1, 8, 9, 4, 5};
  EXPECT_EQ(layer(target.dense(kTo, {20, 90}), 1), layer(source.dense(kFrom, {20, 90}), 1));
  EXPECT_EQ(layer(target.dense(halves, {32, 90}), 2), layer(source.dense(kFrom, {32, 90}), 2));
  const Bytes freed = layer(target.dense(halves, {0, 32}), 2);
  EXPECT_EQ(freed, Bytes(freed.size()));
  EXPECT_EQ(bytes_of(std::get<Frame>(encode_pages(kv, {32, 90}, {})[0])),
            bytes_of(std::get<Frame>(encode_pages(source.pages(kFrom), {32, 90}, {})[0])));
  EXPECT_TRUE(refuses("token 0 has been freed", [&] { encode_pages(kv, {20, 90}, {}); }));
  last.group = 2;
  EXPECT_TRUE(refuses("no block table for the group 2", [&] { encode_pages(kv, {32, 90}, {}); }));
}

TEST_P(Pages, ThatAreWidenedAreCodedAsTheirValuesInBfloat16Are) {
  const PagedCoding coding{Codec::parse("fixed:4")};
  for (const auto& [dtype, type] :
       {std::pair(DType::kFloat8E4M3, Float8{3}), std::pair(DType::kFloat8E5M2, Float8{2})}) {
    const Sample sample = make_sample(dtype, kSizes, Pattern::kRandomBytes);
    for (const Order& order : kOrders) {
      const Pool source(dtype, order, device(), sample.bytes);
      const Pool target(dtype, order, device(), Bytes(sample.bytes.size()));
      PagedKv from = source.pages(kFrom), to = target.pages(kTo);
      from.widens_float8 = to.widens_float8 = true;
      const Bytes narrow = source.dense(kFrom, {5, 83});
      Sample wide{DType::kBFloat16, {2 * kLayers, kHeads, 78, kChannels}, Bytes(2 * narrow.size())};
      for (std::size_t i = 0; i < narrow.size(); ++i)
        store(&wide.bytes[2 * i], type.widen(load<u8>(&narrow[i])));

      const PagedFrames frames = encode_pages(from, {5, 83}, coding);
      const Bytes frame = encode_on(device(), wide, coding.codec);
      ASSERT_EQ(bytes_of(std::get<Frame>(frames[0])), frame);
      decode_pages(frames, {5, 83}, coding, to);
      const Bytes found = target.dense(kTo, {5, 83}), decoded = decode_on(device(), frame);
      for (std::size_t i = 0; i < found.size(); ++i)
        ASSERT_EQ(load<u8>(&found[i]), type.narrow(load<u16>(&decoded[2 * i]))) << i;
    }
  }
}

TEST(Float8, NarrowsToTheNearestCodeAndWidensExactly) {
  const auto value_of = [](u32 bits) { return double{bits_as<float>(bits << 16)}; };
  for (const auto& [type, codes, least, most] : {std::tuple(Float8{3}, 0x7F, 0x1p-9, 448.0),
                                                 std::tuple(Float8{2}, 0x7C, 0x1p-16, 57344.0)}) {
    EXPECT_EQ(value_of(type.widen(1)), least);
    EXPECT_EQ(value_of(type.widen(0x80 | (codes - 1))), -most);
    EXPECT_TRUE(std::isnan(value_of(type.widen(type.narrow(0x7FC0)))));
    for (u32 bits = 0, nearest = 0; bits < 0x7F80; ++bits) {
      if (nearest + 1 < static_cast<u32>(codes)) {
        const double middle =
            (value_of(type.widen(nearest)) + value_of(type.widen(nearest + 1))) / 2;
        if (value_of(bits) > middle || (value_of(bits) == middle && nearest % 2 == 1)) ++nearest;
      }
      ASSERT_EQ(type.narrow(bits), nearest) << bits;
      ASSERT_EQ(type.narrow(bits | 0x8000), nearest | 0x80) << bits;
    }
  }
}

TEST_P(Pages, AreUntouchedByADamagedFrameAndBlocksAreChecked) {
  const Sample sample = make_sample(DType::kBFloat16, kSizes);
  const Pool pool(sample.dtype, kOrders[0], device(), sample.bytes);
  Bytes frame = bytes_of(std::get<Frame>(encode_pages(pool.pages(kFrom), {0, 96}, {}).front()));
  frame[frame.size() - 40] ^= std::byte{1};
  EXPECT_THROW(decode_pages({Frame::view(frame)}, {0, 96}, {}, pool.pages(kTo)), FormatError);
  EXPECT_EQ(pool.memory.read(), sample.bytes);
  EXPECT_TRUE(refuses("no block 12", [&] { encode_pages(pool.pages({3, 12}), {0, 17}, {}); }));
  EXPECT_TRUE(refuses("do not hold 97", [&] { encode_pages(pool.pages(kFrom), {0, 97}, {}); }));
}

}  // namespace
}  // namespace widelane::test
