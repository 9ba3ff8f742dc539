// Queued transfers: what they deliver, what they wait for, and whose failure is whose.
#include <cuda_runtime_api.h>

#include <atomic>
#include <deque>
#include <thread>

#include "link/pipeline.hpp"
#include "sequences.hpp"
#include "small_segments.hpp"

namespace widelane::test {
namespace {

using namespace std::chrono_literals;

cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

void delay(Stream stream) {
  const auto sleep = [](void*) { std::this_thread::sleep_for(3ms); };
  ASSERT_EQ(cudaLaunchHostFunc(native(stream), sleep, nullptr), cudaSuccess);
}

/// Holds a stream up. It gives way at last, so that a call which waits fails instead of hanging.
class Gate {
 public:
  explicit Gate(Stream stream) : stream_(stream) {
    const auto hold = [](void* self) {
      auto& is_open = static_cast<Gate*>(self)->is_open_;
      for (int tries = 0; tries < 10000 && !is_open; ++tries) std::this_thread::sleep_for(1ms);
      is_open = true;
    };
    EXPECT_EQ(cudaLaunchHostFunc(native(stream), hold, this), cudaSuccess);
  }
  ~Gate() {
    is_open_ = true;
    cudaStreamSynchronize(native(stream_));
  }

  /// Returns whether it was still shut.
  bool open() { return !is_open_.exchange(true); }

 private:
  Stream stream_;
  std::atomic<bool> is_open_ = false;
};

/// Counts what is taken, and refuses to hold more than `room`.
struct CountingAllocator final : Allocator {
  void* allocate(std::size_t bytes, Device /*device*/, Stream stream) override {
    if (held + bytes > room) return nullptr;
    void* data = nullptr;
    EXPECT_EQ(cudaMallocAsync(&data, bytes, native(stream)), cudaSuccess);
    most = std::max<std::size_t>(most, held += bytes);
    return data;
  }
  void deallocate(void* data, std::size_t bytes, Device /*device*/,
                  Stream stream) noexcept override {
    cudaFreeAsync(data, native(stream));
    held -= bytes;
  }

  std::atomic<std::size_t> held = 0, most = 0, room = SIZE_MAX;
};

// With a depth of 0 a transfer is one segment. With the other, it goes round its ring.
class GpuTransfers : public SmallSegments, public testing::WithParamInterface<u64> {
 protected:
  GpuTransfers() { link_tuning.depth = GetParam(); }
  void TearDown() override {
    set_allocator({});
    set_staging_limit(0);
    if (gpu_count() > 0) {
      synchronize();
      EXPECT_EQ(Pipeline::held_bytes(kGpu), 0);
    }
    SmallSegments::TearDown();
  }

  static Sample sample_of(unsigned seed, Pattern pattern = Pattern::kChannels) {
    return make_sample(DType::kBFloat16, {41, 300, 64}, pattern, seed);
  }
  static void copy(const Buffer& to, const Buffer& from, Stream stream) {
    gpu::copy(to.data(), from.data(), to.span().size(), stream);
  }
};
INSTANTIATE_TEST_SUITE_P(Depth, GpuTransfers, testing::Values(0, 512 << 10));

TEST_P(GpuTransfers, TakeListsOfMixedDtypesAndCodecsOnEveryRoute) {
  const std::vector<std::pair<Sample, const char*>> cases{
      {make_sample(DType::kUInt8, {777}, Pattern::kRandomBytes), "raw"},
      {sample_of(1), "lossless"},
      {make_sample(DType::kFloat32, {70, 70}), "fixed:6"},
      {make_sample(DType::kFloat32, {0}), "lossless"},
      {make_sample(DType::kInt32, {300, 500}, Pattern::kSmooth), "lossless"},
      {make_sample(DType::kFloat32, {3, 200, 64}), "fixed:3"},
      {make_sample(DType::kFloat8E4M3, {9, 200, 64}), "lossless"},
      {make_sample(DType::kFloat16, {5000, 250}), "bounded:0.05"},
      {sample_of(2), "raw"}};
  std::vector<Buffer> buffers;
  std::vector<TensorView> sources, targets;
  std::vector<Codec> codecs;
  for (const auto& [sample, spec] : cases) {
    sources.push_back(buffers.emplace_back(kGpu, sample.bytes).like(sample.view()));
    targets.push_back(buffers.emplace_back(kGpu, Bytes(sample.bytes.size())).like(sample.view()));
    codecs.push_back(Codec::parse(spec));
  }
  const auto expect_arrival = [&](const Transfer& transfer) {
    transfer.wait();
    for (std::size_t i = 0; i < cases.size(); ++i) {
      EXPECT_TRUE(buffers[2 * i + 1].read() == through(codecs[i], cases[i].first)) << i;
      buffers[2 * i + 1].write(Bytes(cases[i].first.bytes.size()));
    }
  };
  for (const Device place : {Device::cpu(), kGpu}) {
    const Transfer encoding = encode_async(sources, codecs, place);
    std::vector<Frame> frames;
    for (std::size_t i = 0; i < cases.size(); ++i) {
      EXPECT_EQ(frames.emplace_back(encoding.frame(i)).device(), place);
      EXPECT_TRUE(bytes_of(frames[i]) == encode_on(kGpu, cases[i].first, codecs[i])) << i;
    }
    expect_arrival(decode_async(frames, targets));
  }
  for (const bool by_peer : {false, true}) {
    link_tuning.self_peer = by_peer;
    expect_arrival(move_async(sources, targets, codecs));
  }
}

TEST_P(GpuTransfers, DecodeAFrameThatIsGivenTwice) {
  const Sample sample = make_sample(DType::kBFloat16, {3, 200, 64});
  for (const char* spec : {"raw", "lossless"}) {
    const Frame frame =
        encode(Buffer(kGpu, sample.bytes).like(sample.view()), Codec::parse(spec), Device::cpu());
    const Buffer first(kGpu, Bytes(sample.bytes.size())), second(kGpu, Bytes(sample.bytes.size()));
    decode_async(std::vector{frame, frame},
                 std::vector{first.like(sample.view()), second.like(sample.view())})
        .wait();
    EXPECT_TRUE(first.read() == sample.bytes);
    EXPECT_TRUE(second.read() == sample.bytes);
  }
}

TEST_P(GpuTransfers, DecodeAFrameFromTheCallersCopyOfIt) {
  const Sample sample = sample_of(1);
  const Bytes bytes = encode_on(kGpu, sample, {});
  const Buffer staged(kGpu, bytes), out(kGpu, Bytes(sample.bytes.size()));
  decode_async(Frame::view(bytes).relocated(staged.data(), kGpu), out.like(sample.view())).wait();
  EXPECT_TRUE(out.read() == sample.bytes);
}

TEST_P(GpuTransfers, FromSeveralThreadsFollowTheWriterAndPrecedeTheOverwriter) {
  const auto run = [](unsigned seed) {
    const gpu::Scope scope(kGpu);
    const Stream stream = gpu::create_stream(), reader = gpu::create_stream();
    for (const char* spec : {"raw", "lossless", "fixed:4", "bounded:0.05"}) {
      const Codec codec = Codec::parse(spec);
      std::deque<Buffer> values, moved, seen;
      std::vector<Sample> samples;
      for (const Pattern pattern : {Pattern::kChannels, Pattern::kSparse, Pattern::kRandomBytes}) {
        const Bytes& bytes = samples.emplace_back(sample_of(seed, pattern)).bytes;
        values.emplace_back(kGpu, bytes);
        moved.emplace_back(kGpu, Bytes(bytes.size()));
        seen.emplace_back(kGpu, Bytes(bytes.size()));
      }
      const Buffer rubbish(kGpu, Bytes(samples[0].bytes.size(), std::byte{7}));
      const Buffer source(kGpu, Bytes(samples[0].bytes.size()));
      const TensorView like = samples[0].view();
      std::vector<Transfer> encodings;
      for (std::size_t i = 0; i < samples.size(); ++i) {
        delay(stream);
        copy(source, values[i], stream);
        encodings.push_back(encode_async(source.like(like), codec, Device::cpu(), stream));
        move_async(source.like(like), moved[i].like(like), codec, stream, stream)
            .wait_on(kGpu, reader);
        copy(source, rubbish, stream);
        copy(seen[i], moved[i], reader);
      }
      gpu::synchronize(reader);
      for (std::size_t i = 0; i < samples.size(); ++i) {
        const Bytes expected = through(codec, samples[i]);
        EXPECT_TRUE(seen[i].read() == expected) << spec << i;
        delay(stream);
        copy(source, rubbish, stream);
        decode_async(encodings[i].frame(), source.like(like), stream).wait_on(kGpu, reader);
        copy(seen[i], rubbish, reader);
        copy(seen[i], source, reader);
        gpu::synchronize(reader);
        EXPECT_TRUE(seen[i].read() == expected) << spec << i;
      }
    }
  };
  std::vector<std::jthread> threads;
  threads.reserve(3);
  for (unsigned seed = 0; seed < 3; ++seed) threads.emplace_back(run, seed);
}

TEST_P(GpuTransfers, DoNotWaitForTheirStream) {
  if (GetParam() > 0)
    link_tuning.depth = 8 << 20;  // Only an encoding that fits can return at once.
  const Stream stream = gpu::create_stream();
  const Sample sample = sample_of(1);
  const Buffer source(kGpu, sample.bytes), decoded(kGpu, sample.bytes.size()),
      moved(kGpu, sample.bytes.size());
  const TensorView tensor = source.like(sample.view());
  const Frame frame = encode(tensor, {}, Device::cpu());
  const auto queue_all = [&] {
    return std::vector{encode_async(tensor, {}, Device::cpu(), stream),
                       decode_async(frame, decoded.like(tensor), stream),
                       move_async(tensor, moved.like(tensor), {}, stream, stream)};
  };
  reserve_pinned(32 << 20);
  for (const Transfer& transfer : queue_all())
    transfer.wait();  // CUDA waits when it first loads a kernel.

  Gate gate(stream);
  const std::vector<Transfer> transfers = queue_all();
  for (const Transfer& transfer : transfers) EXPECT_FALSE(transfer.done());
  for (const Transfer& transfer : transfers) transfer.wait_on(kGpu, stream);
  EXPECT_TRUE(gate.open());
  gpu::synchronize(stream);
  for (const Transfer& transfer : transfers) EXPECT_TRUE(transfer.done());
  EXPECT_TRUE(bytes_of(transfers[0].frame()) == bytes_of(frame));
}

TEST_P(GpuTransfers, MakeGoodAnEstimateThatWasShort) {
  const Stream stream = gpu::create_stream();
  for (const Pattern pattern :
       {Pattern::kZeros, Pattern::kZeros, Pattern::kRandomBytes, Pattern::kSparse}) {
    const Sample sample = sample_of(1, pattern);
    const Buffer source(kGpu, sample.bytes);
    delay(stream);
    const Transfer transfer = encode_async(source.like(sample.view()), {}, Device::cpu(), stream);
    transfer.wait_on(kGpu, stream);
    EXPECT_TRUE(bytes_of(transfer.frame()) == encode_on(kGpu, sample, {}));
  }
}

TEST_P(GpuTransfers, EndAndDropWhatTheyKeepWithoutAHandle) {
  const Stream stream = gpu::create_stream();
  const Sample sample = sample_of(1);
  std::weak_ptr<Buffer> kept;
  {
    const auto source = std::make_shared<Buffer>(kGpu, sample.bytes);
    delay(stream);
    encode_async(source->like(sample.view()), {}, Device::cpu(), stream).keep(source);
    kept = source;
  }
  for (int tries = 0; tries < 20000 && (!kept.expired() || pinned_memory().in_use > 0); ++tries)
    std::this_thread::sleep_for(1ms);
  EXPECT_TRUE(kept.expired());
  EXPECT_EQ(pinned_memory().in_use, 0);
}

TEST_P(GpuTransfers, KeepTheirFailuresToThemselves) {
  const Sample sample = sample_of(1);
  const Bytes sound = encode_on(kGpu, sample, {});
  Bytes damaged = sound;
  damaged[damaged.size() / 2] ^= std::byte{1};
  const Buffer first(kGpu, sample.bytes.size()), second(kGpu, sample.bytes.size());
  const auto fail = [&] { return decode_async(Frame::view(damaged), first.like(sample.view())); };

  const Transfer bad = fail();
  EXPECT_NO_THROW(decode_async(Frame::view(sound), second.like(sample.view())).wait());
  EXPECT_TRUE(second.read() == sample.bytes);
  EXPECT_NO_THROW(synchronize());
  for (int again = 0; again < 2; ++again)
    EXPECT_TRUE(refuses<FormatError>("checksum", [&] { bad.wait(); }));

  fail().detach();
  std::jthread([] { EXPECT_NO_THROW(synchronize()); }).join();
  EXPECT_TRUE(refuses<FormatError>("checksum", [] { synchronize(); }));
  EXPECT_NO_THROW(synchronize());
  std::jthread([&] { fail().detach(); }).join();
  EXPECT_TRUE(refuses<FormatError>("checksum", [] { synchronize(); }));
}

TEST_P(GpuTransfers, FailAloneAtThePinnedCap) {
  const Sample large = sample_of(1), small = make_sample(DType::kBFloat16, {200, 64});
  const Buffer first(kGpu, large.bytes), second(kGpu, small.bytes);
  const std::size_t usual = pinned_memory().limit;
  set_pinned_limit(256 << 10);
  EXPECT_TRUE(refuses<OutOfMemory>("WIDELANE_PINNED_LIMIT", [&] {
    encode_async(first.like(large.view()), {}, Device::cpu()).wait();
  }));
  EXPECT_TRUE(bytes_of(encode_async(second.like(small.view()), {}, Device::cpu()).frame()) ==
              encode_on(kGpu, small, {}));
  set_pinned_limit(usual);
}

TEST_P(GpuTransfers, StayWithinTheStagingLimitAndUseTheCallersAllocator) {
  constexpr std::size_t kLimit = 4 << 20;
  const auto allocator = std::make_shared<CountingAllocator>();
  const Stream stream = gpu::create_stream();
  const Sample sample = sample_of(1);
  const Buffer source(kGpu, sample.bytes);
  const Bytes expected = encode_on(kGpu, sample, {});
  set_allocator(allocator);
  set_staging_limit(kLimit);
  std::vector<Transfer> transfers;
  for (int i = 0; i < 12; ++i) {
    delay(stream);
    transfers.push_back(encode_async(source.like(sample.view()), {}, Device::cpu(), stream));
  }
  for (const Transfer& transfer : transfers) EXPECT_TRUE(bytes_of(transfer.frame()) == expected);
  EXPECT_GT(allocator->most, 0);
  EXPECT_LE(allocator->most, kLimit);
  EXPECT_EQ(allocator->held, 0);
}

TEST_P(GpuTransfers, ShrinkTheirRingsBeforeTheyRunOutOfMemory) {
  const auto allocator = std::make_shared<CountingAllocator>();
  const Sample sample = make_sample(DType::kBFloat16, {160, 512, 64});
  const Buffer source(kGpu, sample.bytes);
  const Bytes expected = encode_on(kGpu, sample, {});
  const auto encode_it = [&] {
    return encode_async(source.like(sample.view()), {}, Device::cpu()).frame();
  };
  set_allocator(allocator);
  allocator->room = sample.bytes.size() / 2;
  EXPECT_TRUE(bytes_of(encode_it()) == expected);
  allocator->room = 0;
  EXPECT_TRUE(refuses<OutOfMemory>("cuda:0 is out of memory", encode_it));
}

TEST_P(GpuTransfers, OfAStoreFollowTheirStream) {
  const Stream stream = gpu::create_stream();
  const Sequence sequence(256, 0);
  const auto values = std::as_bytes(std::span(sequence.kv));
  const std::vector<std::byte> bytes(values.begin(), values.end()), zeros(bytes.size());
  const Buffer real(kGpu, bytes), blank(kGpu, zeros), pool(kGpu, zeros);
  PagedPrefix part = sequence.part(sequence.kv);
  part.kv.stream = stream;
  PagedLayer& layer = part.kv.layers.front();
  layer.keys.data = pool.data();
  layer.values.data = pool.data() + bytes.size() / 2;
  layer.keys.device = layer.values.device = kGpu;
  Store store({"ram:16MiB"}, {.chunk_tokens = 16});
  {
    Gate gate(stream);
    copy(pool, real, stream);
    const Transfer save = store.save_async({part});
    EXPECT_FALSE(save.done());
    EXPECT_TRUE(gate.open());
    save.wait_on(kGpu, stream);
  }
  delay(stream);
  copy(pool, blank, stream);
  EXPECT_EQ(store.load_async({part}).tokens(), 256);
  gpu::synchronize(stream);
  EXPECT_TRUE(pool.read() == bytes);
  EXPECT_EQ(sequence.load(store).tokens, 256);
}

TEST_P(GpuTransfers, GiveTheirFramesBackWithTheLastHandle) {
  const Sample sample = sample_of(1);
  const Buffer source(kGpu, sample.bytes);
  const std::size_t before = pinned_memory().in_use;
  for (int round = 0; round < 20; ++round) {
    encode_async(source.like(sample.view()), {}, Device::cpu()).wait();
    ASSERT_EQ(pinned_memory().in_use, before);
  }
}

TEST_F(OnGpu, ALoweredCapAlsoHoldsWithinASlabThatIsInUse) {
  const gpu::Scope scope(kGpu);
  reserve_pinned(16 << 20);
  const PinnedBlock kept(256);
  const PinnedMemory before = pinned_memory();
  set_pinned_limit(before.in_use + (1 << 20));
  EXPECT_THROW(PinnedBlock(2 << 20), OutOfMemory);
  set_pinned_limit(before.limit);
}

TEST_F(OnGpu, ReservedPinnedMemoryServesWithoutGrowing) {
  const Sample sample = make_sample(DType::kBFloat16, {64, 512, 64});
  const Buffer source(kGpu, sample.bytes);
  reserve_pinned(96 << 20);
  const std::size_t reserved = pinned_memory().reserved;
  EXPECT_GE(reserved, 96 << 20);
  std::vector<Frame> frames;
  frames.reserve(24);
  while (frames.size() < 24)
    frames.push_back(encode_async(source.like(sample.view()), {}, Device::cpu()).frame());
  EXPECT_EQ(pinned_memory().reserved, reserved);
}

}  // namespace
}  // namespace widelane::test
