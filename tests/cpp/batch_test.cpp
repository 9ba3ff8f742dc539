// Many tensors in one call, in the caller's memory.
#include "format/layout.hpp"
#include "staged_batch.hpp"

namespace widelane::test {
namespace {

using Batch = Everywhere;

TEST_P(Batch, GivesTheFramesOfSingleCalls) {
  for (const char* spec : {"raw", "lossless", "fixed:5", "bounded:1"}) {
    const Codec codec = Codec::parse(spec, 0);
    std::vector<Sample> samples;
    for (unsigned i = 0; i < 210; ++i) {
      const DType dtype =
          std::array{DType::kBFloat16, DType::kFloat32, DType::kBFloat16, DType::kInt16}[i % 4];
      if (codec.takes(dtype))
        samples.push_back(make_sample(dtype, {i % 7 * 50, i}, Pattern::kChannels, i));
    }
    // More chunks than a GPU runs at once. A block of the kernel that packs bools then takes
    // several, from one job and from the next.
    samples.insert(samples.begin() + 2, make_sample(DType::kBFloat16, {1100 * 64, 128}));
    if (codec.takes(DType::kFloat8E4M3)) {
      samples.insert(samples.end(), {make_sample(DType::kFloat8E4M3, {300, 128}),
                                     make_sample(DType::kFloat8E5M2, {77})});
    }
    if (codec.takes(DType::kBool))
      samples.insert(samples.end(), 2, make_sample(DType::kBool, {1100 * 64, 128}));
    // Pictures have a kernel that no other job may share.
    if (codec.takes(DType::kUInt8)) {
      samples.insert(samples.begin(),
                     {make_sample(DType::kUInt8, {90, 70, 3}), make_sample(DType::kUInt8, {9000}),
                      make_sample(DType::kInt8, {90, 200})});
    }
    const StagedBatch batch(device(), samples, codec);
    batch.encode();
    batch.decode();
    const std::vector<std::int64_t> sizes = batch.sizes();
    for (std::size_t i = 0; i < samples.size(); ++i) {
      Bytes frame = batch.frames[i].read();
      frame.resize(sizes[i]);
      ASSERT_TRUE(frame == encode_on(device(), samples[i], codec)) << spec << " " << i;
      ASSERT_TRUE(batch.outputs[i].read() == decode_on(device(), frame)) << spec << " " << i;
    }
    EXPECT_EQ(batch.statuses(), std::vector(samples.size(), Status::kOk));
  }
}

TEST_P(Batch, AFailureStaysUntilItIsCleared) {
  const StagedBatch batch(device(), {2, make_sample(DType::kFloat16, {200, 64})}, {});
  batch.encode();
  batch.frames[1].write(Bytes(4));
  batch.decode();
  batch.encode();
  batch.decode();
  EXPECT_EQ(batch.statuses(), (std::vector{Status::kOk, Status::kWrongHeader}));
  EXPECT_TRUE(refuses<FormatError>("header", [&] { check(batch.statuses()[1]); }));
}

TEST_P(Batch, RefusesWhatItCannotUse) {
  const Buffer memory(device(), 1 << 20);
  const TensorView tensor{memory.data(), DType::kFloat32, {100, 50}, device(), {1, 100}};
  const std::span<std::byte> roomy = memory.span().subspan(1 << 16, 1 << 16);
  const std::span<std::byte> tight = roomy.first(100);
  const std::span<std::byte> workspace = memory.span().subspan(1 << 18);
  auto* size = reinterpret_cast<std::int64_t*>(memory.data() + (1 << 17));
  EXPECT_TRUE(refuses("has room for 100",
                      [&] { encode_into({&tensor, 1}, {}, {&tight, 1}, size, workspace); }));
  EXPECT_TRUE(refuses("workspace", [&] { encode_into({&tensor, 1}, {}, {&roomy, 1}, size, {}); }));
  EXPECT_TRUE(
      refuses("with 0 frames", [&] { encode_into({&tensor, 1}, {}, {}, size, workspace); }));
  EXPECT_TRUE(
      refuses("null", [&] { encode_into({&tensor, 1}, {}, {&roomy, 1}, nullptr, workspace); }));
  EXPECT_TRUE(refuses("'auto'", [&] { workspace_bytes({&tensor, 1}, Codec::parse("auto")); }));
  EXPECT_NO_THROW(encode_into({}, {}, {}, nullptr, {}));
}

Bytes digest_on(Device device, const Sample& sample, std::size_t misalignment = 0) {
  Bytes shifted(misalignment);
  shifted.insert(shifted.end(), sample.bytes.begin(), sample.bytes.end());
  const Buffer memory(device, shifted);
  const Buffer out(device, digest_bytes(sample.bytes.size()));
  digest({memory.data() + misalignment, sample.dtype, sample.shape, device}, out.span());
  EXPECT_TRUE(memory.read() == shifted);
  return out.read();
}

TEST_P(Batch, ADigestIsTheIndexOfARawFrame) {
  for (const std::int64_t count : {0, 1, 8192, 8193, 300'001}) {
    const Sample sample = make_sample(DType::kFloat16, {count});
    const Layout layout = Layout::of({Codec::raw(), sample.dtype, sample.shape});
    const Bytes frame = encode_on(Device::cpu(), sample, Codec::raw());
    const Bytes index(frame.data() + layout.header.bytes, frame.data() + layout.index_end());
    EXPECT_TRUE(digest_on(device(), sample) == index) << count;
    EXPECT_TRUE(digest_on(device(), sample, 3) == index) << count;
  }
}

TEST_P(Batch, ADigestShowsAChangeOfOneBit) {
  Sample sample = make_sample(DType::kFloat32, {100, 333});
  const Bytes before = digest_on(device(), sample);
  for (const std::size_t at : {std::size_t{0}, std::size_t{50'000}, sample.bytes.size() - 1}) {
    sample.bytes[at] ^= std::byte{0x80};
    EXPECT_FALSE(digest_on(device(), sample) == before) << at;
    sample.bytes[at] ^= std::byte{0x80};
  }
  EXPECT_TRUE(digest_on(device(), sample) == before);
}

TEST_P(Batch, ADigestRefusesWhatItCannotUse) {
  const Buffer memory(device(), 1 << 16);
  const Buffer out(device(), 64);
  TensorView tensor{memory.data(), DType::kFloat32, {100, 50}, device()};
  EXPECT_TRUE(refuses("needs 32", [&] { digest(tensor, out.span().first(16)); }));
  if (device().is_cuda()) {
    EXPECT_TRUE(refuses("aligned", [&] { digest(tensor, out.span().subspan(8)); }));
  }
  tensor.strides = {1, 100};
  EXPECT_TRUE(refuses("dense", [&] { digest(tensor, out.span()); }));
}

WL_RUN_EVERYWHERE(Batch);

}  // namespace
}  // namespace widelane::test
