// Any bytes give the right tensor or an error.
#include <cmath>

#include "format/checksum.hpp"
#include "format/layout.hpp"
#include "samples.hpp"

namespace widelane::test {
namespace {

struct Case {
  Codec codec;
  Sample sample;
  Bytes frame;
};

// Between them they have every kind of chunk.
std::vector<Case> small_cases() {
  std::vector<Case> cases;
  const auto add = [&](const char* spec, DType dtype, const Shape& shape, Pattern pattern) {
    Case made{Codec::parse(spec), make_sample(dtype, shape, pattern), {}};
    made.frame = encode_on(Device::cpu(), made.sample, made.codec);
    cases.push_back(std::move(made));
  };
  add("raw", DType::kFloat16, {37}, Pattern::kChannels);
  add("lossless", DType::kInt32, {0}, Pattern::kChannels);
  add("lossless", DType::kBFloat16, {16, 64}, Pattern::kChannels);
  add("lossless", DType::kBFloat16, {999}, Pattern::kSparse);
  add("lossless", DType::kFloat32, {6, 64}, Pattern::kCoarse);
  add("lossless", DType::kFloat64, {200}, Pattern::kSparse);
  add("lossless", DType::kFloat64, {17, 64}, Pattern::kCoarse);  // Of two parts.
  add("lossless", DType::kFloat8E5M2, {1501}, Pattern::kSparse);
  add("lossless", DType::kFloat8E4M3, {1024}, Pattern::kCoarse);
  add("lossless", DType::kInt32, {300}, Pattern::kSparse);
  add("lossless", DType::kFloat16, {100}, Pattern::kRandomBytes);
  add("lossless", DType::kBFloat16, {128, 128}, Pattern::kConstant);
  add("lossless", DType::kInt16, {20, 20, 3}, Pattern::kSmooth);
  add("lossless", DType::kUInt8, {20, 40}, Pattern::kCoarse);
  add("bounded:3", DType::kInt64, {500}, Pattern::kSpecials);
  add("bounded:0.01", DType::kFloat16, {5, 16, 18}, Pattern::kSmooth);
  add("bounded:0.01", DType::kFloat32, {100, 5}, Pattern::kSpecials);
  add("bounded:1e-12", DType::kFloat64, {300}, Pattern::kSmooth);
  add("bounded:1000", DType::kFloat32, {40, 40}, Pattern::kChannels);
  add("fixed:3", DType::kFloat32, {130}, Pattern::kSpecials);
  add("fixed:2", DType::kFloat16, {64, 64}, Pattern::kChannels);
  return cases;
}

struct Outcome {
  std::vector<Status> statuses;
  Bytes tensors;
};

// In one call, and without the checks that Frame::view makes on the host.
Outcome decode_all(Device device, const Case& original, const std::vector<Bytes>& frames) {
  const std::size_t spacing = pad16(original.frame.size());
  const std::size_t tensor_bytes = original.sample.bytes.size();
  Bytes joined(frames.size() * spacing);
  for (std::size_t i = 0; i < frames.size(); ++i)
    std::ranges::copy(frames[i], &joined[i * spacing]);
  const Buffer in(device, joined);
  const Buffer out(device, Bytes(frames.size() * tensor_bytes));
  const Buffer statuses(device, Bytes(frames.size() * sizeof(Status)));
  std::vector<std::span<const std::byte>> spans;
  std::vector<TensorView> tensors;
  for (std::size_t i = 0; i < frames.size(); ++i) {
    spans.emplace_back(in.data() + i * spacing, frames[i].size());
    tensors.push_back(
        {out.data() + i * tensor_bytes, original.sample.dtype, original.sample.shape, device});
  }
  const Buffer workspace(device, workspace_bytes(tensors, original.codec));
  decode_into(spans, original.codec, tensors, reinterpret_cast<Status*>(statuses.data()),
              workspace.span());
  Outcome outcome{std::vector<Status>(frames.size()), out.read()};
  statuses.read(std::as_writable_bytes(std::span(outcome.statuses)));
  return outcome;
}

void reseal(Bytes& frame, const Layout& layout) {
  u64 start = layout.index_end();
  for (u32 chunk = 0; chunk < layout.chunks; ++chunk) {
    std::byte* entry = &frame[layout.header.bytes + chunk * sizeof(IndexEntry)];
    const u64 end = load<u64>(entry);
    store(entry + sizeof end,
          checksum(std::span(frame).subspan(start, end - start), layout.header.checksum, chunk));
    start = end;
  }
}

using Damage = Everywhere;

TEST_P(Damage, EveryTruncationIsRefused) {
  for (const Case& original : small_cases()) {
    std::vector<Bytes> frames;
    for (std::size_t size = 0; size < original.frame.size(); ++size) {
      frames.emplace_back(original.frame.begin(), original.frame.begin() + size);
      ASSERT_TRUE(refuses<FormatError>("truncated", [&] { Frame::view(frames.back()); })) << size;
    }
    EXPECT_EQ(std::ranges::count(decode_all(device(), original, frames).statuses, Status::kOk), 0);
  }
}

TEST_P(Damage, EveryBitFlipIsRefused) {
  for (const Case& original : small_cases()) {
    std::vector<Bytes> frames(8 * original.frame.size(), original.frame);
    for (std::size_t bit = 0; bit < frames.size(); ++bit) {
      frames[bit][bit / 8] ^= std::byte{1} << bit % 8;
      if (!device().is_cuda()) {
        ASSERT_THROW(decode_on(device(), frames[bit]), FormatError) << bit;
      }
    }
    EXPECT_EQ(std::ranges::count(decode_all(device(), original, frames).statuses, Status::kOk), 0);
  }
}

TEST_P(Damage, ForgedChunksGiveOneResultEverywhere) {
  std::mt19937 random(7);
  std::ptrdiff_t refused = 0;
  for (const Case& original : small_cases()) {
    const Layout layout = Layout::of(Frame::view(original.frame).info());
    const std::size_t payload = original.frame.size() - layout.index_end();
    if (payload == 0) continue;
    std::vector<Bytes> frames(600, original.frame);
    for (Bytes& frame : frames) {
      // Heads and models are short, and are where a decoder is most easily led astray.
      const std::size_t reach = std::min<std::size_t>(payload, 16 << random() % 8);
      for (unsigned changes = 1 << random() % 6; changes > 0; --changes) {
        frame[layout.index_end() + random() % reach] =
            static_cast<std::byte>(random() >> random() % 32);
      }
      reseal(frame, layout);
    }
    const Outcome outcome = decode_all(device(), original, frames);
    const Outcome reference =
        on_baseline([&] { return decode_all(Device::cpu(), original, frames); });
    EXPECT_TRUE(outcome.statuses == reference.statuses)
        << describe(original.sample.dtype, original.sample.shape);
    EXPECT_TRUE(outcome.tensors == reference.tensors)
        << describe(original.sample.dtype, original.sample.shape);
    refused += std::ranges::count(outcome.statuses, Status::kBadChunk);
    EXPECT_EQ(std::ranges::count(outcome.statuses, Status::kBadChecksum), 0);
  }
  EXPECT_GT(refused, 1000);
}

TEST_P(Damage, AFailedChunkIsNanAndSparesTheOthers) {
  for (const char* spec : {"raw", "lossless", "fixed:4"}) {
    Case original{Codec::parse(spec), make_sample(DType::kBFloat16, {3, 128, 64}), {}};
    original.frame = encode_on(device(), original.sample, original.codec);
    const std::vector<float> whole =
        to_floats(DType::kBFloat16, decode_on(device(), original.frame));
    Bytes damaged = original.frame;
    damaged[damaged.size() / 2] ^= std::byte{4};
    const Outcome outcome = decode_all(device(), original, {damaged});
    EXPECT_EQ(outcome.statuses[0], Status::kBadChecksum);
    const std::vector<float> values = to_floats(DType::kBFloat16, outcome.tensors);
    for (std::size_t i = 0; i < values.size(); ++i) {
      ASSERT_TRUE(i / (128 * 64) == 1 ? std::isnan(values[i]) : values[i] == whole[i])
          << spec << " " << i;
    }
  }
}

TEST_P(Damage, AFailedTileOfPanelsIsNanAndSparesTheOthers) {
  for (const Shape& shape : {Shape{100001}, {30001, 3}, {300, 333}, {200, 170, 3}, {30, 50, 70}}) {
    Case original{Codec::parse("bounded:0.1"), make_sample(DType::kFloat32, shape), {}};
    original.frame = encode_on(device(), original.sample, original.codec);
    const Layout layout = Layout::of(Frame::view(original.frame).info());
    const std::vector<float> whole =
        to_floats(DType::kFloat32, decode_on(device(), original.frame));
    std::vector<int> failures(whole.size());
    for (u32 chunk = 0; chunk < layout.chunks; ++chunk) {
      Bytes damaged = original.frame;
      damaged[load<u64>(&damaged[layout.header.bytes + chunk * sizeof(IndexEntry)]) - 200] ^=
          std::byte{4};
      const Outcome outcome = decode_all(device(), original, {damaged});
      EXPECT_EQ(outcome.statuses[0], Status::kBadChecksum);
      const std::vector<float> values = to_floats(DType::kFloat32, outcome.tensors);
      for (std::size_t i = 0; i < values.size(); ++i) {
        ASSERT_TRUE(std::isnan(values[i]) || values[i] == whole[i]) << i;
        failures[i] += std::isnan(values[i]) ? 1 : 0;
      }
    }
    EXPECT_GT(layout.chunks, 2);
    EXPECT_EQ(std::ranges::count(failures, 1), std::ssize(failures));
  }
}

TEST_P(Damage, AChunkCannotChangePlaceOrFrame) {
  const Codec raw = Codec::parse("raw");
  const Sample sample = make_sample(DType::kUInt8, {2, kRawChunkBytes});
  const Layout layout = Layout::of({raw, sample.dtype, sample.shape});
  Bytes swapped = encode_on(device(), sample, raw);
  Bytes rehoused = swapped;
  std::byte* index = &swapped[layout.header.bytes];
  std::swap_ranges(index + 8, index + 16, index + 24);
  std::swap_ranges(index + 32, index + 32 + kRawChunkBytes, index + 32 + kRawChunkBytes);
  EXPECT_TRUE(refuses<FormatError>("checksum", [&] { decode_on(device(), swapped); }));

  std::memcpy(rehoused.data(), write_header({raw, DType::kInt8, sample.shape}).quads,
              layout.header.bytes);
  EXPECT_TRUE(refuses<FormatError>("checksum", [&] { decode_on(device(), rehoused); }));
}

WL_RUN_EVERYWHERE(Damage);

TEST(Header, ALieAboutTheShapeIsRefusedBeforeAnyAllocation) {
  for (const char* spec : {"raw", "lossless", "fixed:2", "bounded:1"}) {
    const Header header = write_header({Codec::parse(spec), DType::kFloat32, {1 << 20, 1 << 20}});
    Bytes frame(4096);
    std::memcpy(frame.data(), header.quads, header.bytes);
    EXPECT_TRUE(refuses<FormatError>("truncated", [&] { Frame::view(frame); }));
  }
}

TEST(Header, RefusesABoundThatNoEncoderTakes) {
  Bytes frame =
      encode_on(Device::cpu(), make_sample(DType::kFloat32, {9}), Codec::parse("bounded:1"));
  for (const double bound : {-1.0, -0.0, double{NAN}, double{INFINITY}}) {
    store(&frame[12], bound);
    store(&frame[24], checksum(std::span(frame).first(24)));
    EXPECT_TRUE(refuses<FormatError>("header is invalid", [&] { Frame::view(frame); })) << bound;
  }
}

TEST(Header, NamesWhatIsWrong) {
  const Bytes frame = encode_on(Device::cpu(), make_sample(DType::kFloat32, {9}), {});
  const auto changed = [&](std::size_t at, bool sealed) {
    return [&, at, sealed] {
      Bytes copy = frame;
      copy[at] = std::byte{99};
      if (sealed) store(&copy[24], checksum(std::span(copy).first(24)));
      Frame::view(copy);
    };
  };
  EXPECT_TRUE(refuses<FormatError>("not a Widelane frame", changed(0, false)));
  EXPECT_TRUE(refuses<FormatError>("version 99", changed(4, false)));
  EXPECT_TRUE(refuses<FormatError>("checksum", changed(8, false)));
  EXPECT_TRUE(refuses<FormatError>("codec number 99", changed(6, true)));
  EXPECT_TRUE(refuses<FormatError>("dtype number 99", changed(8, true)));
  EXPECT_TRUE(refuses<FormatError>("channel axis 99", changed(10, true)));
  EXPECT_TRUE(refuses<FormatError>("shortest form", changed(20, true)));
  Bytes longer = frame;
  longer.push_back({});
  EXPECT_TRUE(refuses<FormatError>("followed by 1 bytes", [&] { Frame::view(longer); }));
}

}  // namespace
}  // namespace widelane::test
