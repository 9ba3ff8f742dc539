// Ordering on the caller's streams, with delays that expose any work which does not wait its turn.
#include <cuda_runtime_api.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "small_segments.hpp"
#include "staged_batch.hpp"

namespace widelane::test {
namespace {

cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

void delay(Stream stream) {
  const auto sleep = [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(20)); };
  ASSERT_EQ(cudaLaunchHostFunc(native(stream), sleep, nullptr), cudaSuccess);
}

class GpuStreams : public SmallSegments {
 protected:
  // Runs `test` with a tensor of one segment and of many, under each codec.
  static void each_case(const std::function<void(const Sample&, const Codec&)>& test) {
    for (const std::int64_t heads : {1, 40}) {
      for (const char* spec : {"raw", "lossless", "fixed:4", "bounded:0.05"}) {
        SCOPED_TRACE(spec + std::to_string(heads));
        test(make_sample(DType::kBFloat16, {heads, 128, 64}), Codec::parse(spec));
      }
    }
  }
  static void copy(const Buffer& to, const Buffer& from, Stream stream) {
    gpu::copy(to.data(), from.data(), to.span().size(), stream);
  }
};

TEST_F(GpuStreams, EncodingWaitsForTheWriter) {
  const Stream stream = gpu::create_stream();
  each_case([&](const Sample& sample, const Codec& codec) {
    const Buffer values(kGpu, sample.bytes);
    const Buffer tensor(kGpu, Bytes(sample.bytes.size()));
    delay(stream);
    copy(tensor, values, stream);
    const Frame frame = encode(tensor.like(sample.view()), codec, Device::cpu(), stream);
    EXPECT_TRUE(bytes_of(frame) == encode_on(kGpu, sample, codec));
  });
}

TEST_F(GpuStreams, DecodingWaitsForTheLastReader) {
  const Stream stream = gpu::create_stream();
  each_case([&](const Sample& sample, const Codec& codec) {
    const Frame frame =
        encode(Buffer(kGpu, sample.bytes).like(sample.view()), codec, Device::cpu());
    const Bytes old(sample.bytes.size(), std::byte{7});
    const Buffer tensor(kGpu, old);
    const Buffer saved(kGpu, old.size());
    delay(stream);
    copy(saved, tensor, stream);
    decode(frame, tensor.like(sample.view()), stream);
    EXPECT_TRUE(saved.read() == old);
    EXPECT_TRUE(tensor.read() == through(codec, sample));
  });
}

TEST_F(GpuStreams, AQueuedMoveIsOrderedOnBothStreams) {
  const Stream from = gpu::create_stream();
  const Stream to = gpu::create_stream();
  for (const bool by_peer : {false, true}) {
    link_tuning.self_peer = by_peer;
    for (const Stream late : {from, to}) {
      each_case([&](const Sample& sample, const Codec& codec) {
        const Bytes old(sample.bytes.size(), std::byte{7});
        const Buffer values(kGpu, sample.bytes);
        const Buffer rubbish(kGpu, old), source(kGpu, old), target(kGpu, old),
            before(kGpu, old.size()), after(kGpu, old.size());
        delay(late);
        copy(source, values, from);
        copy(before, target, to);
        move(source.like(sample.view()), target.like(sample.view()), {codec, from, to, true});
        copy(source, rubbish, from);
        copy(after, target, to);
        gpu::synchronize(from);
        gpu::synchronize(to);
        EXPECT_TRUE(before.read() == old);
        EXPECT_TRUE(after.read() == through(codec, sample));
        synchronize();
      });
    }
  }
}

TEST_F(GpuStreams, QueuedMovesNeitherWaitNorShareBuffers) {
  const Stream from = gpu::create_stream();
  const Stream to = gpu::create_stream();
  std::vector<Sample> samples;
  std::vector<Buffer> sources, targets;
  for (unsigned seed = 0; seed < 3; ++seed) {
    samples.push_back(make_sample(DType::kBFloat16, {40, 128, 64}, Pattern::kChannels, seed));
    sources.emplace_back(kGpu, samples.back().bytes);
    targets.emplace_back(kGpu, samples.back().bytes.size());
  }
  const auto queue_all = [&] {
    for (std::size_t i = 0; i < samples.size(); ++i) {
      move(sources[i].like(samples[i].view()), targets[i].like(samples[i].view()),
           {{}, from, to, true});
    }
  };
  queue_all();  // CUDA waits for the device when it first loads a kernel.
  synchronize();
  for (const Buffer& target : targets) target.write(Bytes(target.span().size()));

  // The gate gives up at last, so that a move which waits for it fails the test instead of hanging.
  static std::atomic<bool> open;
  open = false;
  const auto gate = [](void*) {
    for (int tries = 0; tries < 20000 && !open; ++tries)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    open = true;
  };
  ASSERT_EQ(cudaLaunchHostFunc(native(to), gate, nullptr), cudaSuccess);
  queue_all();
  EXPECT_FALSE(open.exchange(true));
  synchronize();
  for (std::size_t i = 0; i < samples.size(); ++i)
    EXPECT_TRUE(targets[i].read() == samples[i].bytes);
}

TEST_F(GpuStreams, AGraphReplaysBatchCallsOnNewValues) {
  const Stream stream = gpu::create_stream();
  for (const char* spec : {"raw", "lossless", "fixed:4", "bounded:0.05"}) {
    const Codec codec = Codec::parse(spec);
    const auto samples = [](unsigned seed) {
      return std::vector{make_sample(DType::kBFloat16, {3, 200, 64}, Pattern::kChannels, seed),
                         make_sample(DType::kFloat32, {99}, Pattern::kSparse, seed),
                         make_sample(DType::kBFloat16, {70, 70}, Pattern::kSparse, seed)};
    };
    const StagedBatch batch(kGpu, samples(0), codec);
    const TensorView tensor = batch.inputs[0].like(samples(0)[0].view());
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t runnable = nullptr;
    ASSERT_EQ(cudaStreamBeginCapture(native(stream), cudaStreamCaptureModeGlobal), cudaSuccess);
    batch.encode(stream);
    batch.decode(stream);
    EXPECT_TRUE(refuses("CUDA graph", [&] { encode(tensor, codec, Device::cpu(), stream); }));
    ASSERT_EQ(cudaStreamEndCapture(native(stream), &graph), cudaSuccess);
    ASSERT_EQ(cudaGraphInstantiate(&runnable, graph), cudaSuccess);
    for (const unsigned seed : {1, 2}) {
      const std::vector<Sample> fresh = samples(seed);
      for (std::size_t i = 0; i < fresh.size(); ++i) batch.inputs[i].write(fresh[i].bytes);
      ASSERT_EQ(cudaGraphLaunch(runnable, native(stream)), cudaSuccess);
      gpu::synchronize(stream);
      for (std::size_t i = 0; i < fresh.size(); ++i)
        EXPECT_TRUE(batch.outputs[i].read() == through(codec, fresh[i]));
    }
    cudaGraphExecDestroy(runnable);
    cudaGraphDestroy(graph);
  }
}

}  // namespace
}  // namespace widelane::test
