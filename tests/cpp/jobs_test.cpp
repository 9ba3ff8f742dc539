// Codecs' traits, layouts, and the jobs that run chunks of them.
#include <algorithm>
#include <deque>

#include "codec/chunk_coders.hpp"
#include "samples.hpp"

namespace widelane::test {
namespace {

Layout layout_of(const char* spec, DType dtype, const Shape& shape) {
  return Layout::of(frame_info(Codec::parse(spec), dtype, shape));
}

TEST(Traits, SayWhatEachCodecDoes) {
  const auto abilities = [](const char* spec) {
    const Codec codec = Codec::parse(spec);
    EXPECT_EQ(codec.spec(), spec);
    return std::string(codec.is_lossy() ? " lossy" : "") + (codec.knows_size() ? " sized" : "") +
           (codec.runs_in_graph() ? " graph" : "") + (codec.is_host_driven() ? " host" : "") +
           (codec.uses_profile() ? " profile" : "") + (codec.needs_context() ? " context" : "");
  };
  EXPECT_EQ(abilities("raw"), " sized graph");
  EXPECT_EQ(abilities("lossless"), " graph");
  EXPECT_EQ(abilities("fixed:3"), " lossy sized graph");
  EXPECT_EQ(abilities("bounded:0"), " graph");
  EXPECT_EQ(abilities("bounded:0.5"), " lossy graph");
  EXPECT_EQ(abilities("calibrated:1.5"), " lossy profile context");
  EXPECT_EQ(abilities("video:22"), " lossy host profile");
  EXPECT_EQ(abilities("auto"), "");
  EXPECT_TRUE(refuses(
      "are lossless, fixed:2 to fixed:8, bounded:ERR, calibrated:BITS, video:QP, raw and auto",
      [] { Codec::parse("raw:1"); }));
  EXPECT_TRUE(
      refuses("unknown kind", [] { max_frame_bytes({Codec::Kind{77}}, DType::kInt8, {4}); }));
}

TEST(Layouts, AreExactOnlyForRawAndLossless) {
  for (const char* spec : {"raw", "lossless", "auto"})
    EXPECT_TRUE(layout_of(spec, DType::kInt16, {99}).is_exact()) << spec;
  for (const char* spec : {"fixed:8", "bounded:0", "video:0"})
    EXPECT_FALSE(layout_of(spec, DType::kFloat32, {99}).is_exact()) << spec;
}

TEST(Layouts, HaveBandsThatCoverTheTensorInOrder) {
  for (const char* spec : {"raw", "lossless", "fixed:4"}) {
    for (const Shape& shape : {Shape{3, 1100, 200}, Shape{70'001}, Shape{0}}) {
      const Layout layout = layout_of(spec, DType::kBFloat16, shape);
      const u32 step = layout.chunks_per_band();
      ASSERT_EQ(layout.chunks % step, 0);
      EXPECT_EQ(layout.chunk_start(0), 0);
      EXPECT_EQ(layout.chunk_start(layout.chunks), layout.tensor_bytes);
      for (u32 chunk = 0; chunk < layout.chunks; chunk += step) {
        EXPECT_LE(layout.chunk_start(chunk + step) - layout.chunk_start(chunk), layout.band_bytes())
            << spec << " " << chunk;
      }
    }
  }
  EXPECT_EQ(layout_of("lossless", DType::kInt16, {900, 900}).chunks_per_band(), 1);
}

/// The memory for one tensor's trip through jobs, and the frame that a call of its own gives.
struct Trip {
  Layout layout;
  Bytes expected;
  Buffer input, frame, output, status;

  Trip(Device device, const char* spec, const Sample& sample)
      : layout(layout_of(spec, sample.dtype, sample.shape)),
        expected(encode_on(device, sample, Codec::parse(spec))),
        input(device, sample.bytes),
        frame(device, layout.max_frame_bytes()),
        output(device, sample.bytes.size()),
        status(device, Bytes(sizeof(Status))) {}

  /// The job for chunks `first` to `last`, at their positions in the whole frame.
  [[nodiscard]] Job run_of(u32 first, u32 last, Direction direction) const {
    const Buffer& tensor = direction == Direction::kEncode ? input : output;
    Job job = Job::whole(layout, tensor.data(), frame.data(), expected.size());
    job.first = first;
    job.count = last - first;
    job.status = reinterpret_cast<Status*>(status.data());
    if (first == 0) return job;
    job.header = nullptr;
    job.index += first * sizeof(IndexEntry);
    job.begin = layout.entry_in(expected.data(), first - 1).end;
    job.chunks = frame.data() + job.begin;
    return job;
  }
};

class MixedJobs : public Everywhere {
 protected:
  /// Runs all the trips in one call, each cut into at most `runs` jobs.
  static void run(const std::deque<Trip>& trips, u32 runs, Direction direction) {
    std::vector<Job> jobs;
    std::vector<Buffer> scratch;
    for (const Trip& trip : trips) {
      const u32 chunks = trip.layout.chunks;
      for (u32 first = 0, step = ceil_div(chunks, runs); first < chunks; first += step) {
        Job& job = jobs.emplace_back(trip.run_of(first, lesser(first + step, chunks), direction));
        job.scratch = scratch.emplace_back(device(), scratch_bytes(job.layout, job.count)).data();
      }
    }
    std::shuffle(jobs.begin(), jobs.end(), std::mt19937(runs));
    if (!device().is_cuda()) return run_on_cpu(jobs, direction);
    const Buffer table(device(), jobs.size() * sizeof(Job));
    const gpu::Scope scope(device());
    run_on_gpu(jobs, direction, reinterpret_cast<Job*>(table.data()), {});
    table.wait();
  }
};

TEST_P(MixedJobs, GiveTheFramesOfSingleCalls) {
  for (const u32 runs : {1, 3}) {
    std::deque<Trip> trips;
    std::vector<std::string> names;
    for (const char* spec : {"fixed:2", "raw", "bounded:2", "fixed:8", "lossless", "fixed:5",
                             "bounded:0", "bounded:0.01"}) {
      for (const DType dtype : {DType::kBFloat16, DType::kFloat32, DType::kUInt8, DType::kFloat16,
                                DType::kBool, DType::kInt32, DType::kFloat64}) {
        if (!Codec::parse(spec).takes(dtype)) continue;
        for (const Shape& shape : {Shape{2, 600, 130}, Shape{777}, Shape{0, 5}}) {
          trips.emplace_back(device(), spec, make_sample(dtype, shape));
          names.push_back(spec + (" " + describe(dtype, shape)));
        }
      }
    }
    run(trips, runs, Direction::kEncode);
    run(trips, runs, Direction::kDecode);
    for (std::size_t i = 0; i < trips.size(); ++i) {
      Bytes frame = trips[i].frame.read();
      frame.resize(trips[i].expected.size());
      ASSERT_TRUE(frame == trips[i].expected) << names[i];
      ASSERT_TRUE(trips[i].output.read() == decode_on(device(), frame)) << names[i];
      ASSERT_TRUE(trips[i].status.read() == Bytes(sizeof(Status))) << names[i];
    }
  }
}

TEST_P(MixedJobs, RefuseVideo) {
  Job job{};
  job.layout = layout_of("video:22", DType::kFloat16, {64, 64});
  job.count = 1;
  EXPECT_TRUE(refuses("driven from the host", [&] {
    if (device().is_cuda()) return run_on_gpu(job, Direction::kEncode, {});
    run_on_cpu({&job, 1}, Direction::kEncode);
  }));
}

WL_RUN_EVERYWHERE(MixedJobs);

using LookbackOnGpu = OnGpu;

TEST_F(LookbackOnGpu, GivesUpOnAChunkThatNeverStarts) {
  const Trip trip(kGpu, "lossless", make_sample(DType::kBFloat16, {2000, 512, 64}));
  const Buffer scratch(kGpu, scratch_bytes(trip.layout, trip.layout.chunks));
  const Buffer end(kGpu, Bytes(sizeof(std::int64_t)));
  Job job = trip.run_of(0, trip.layout.chunks, Direction::kEncode);
  job.scratch = scratch.data();
  job.end = reinterpret_cast<std::int64_t*>(end.data());
  const auto frame = [&] {
    Bytes bytes = trip.frame.read();
    bytes.resize(trip.expected.size());
    return bytes;
  };
  const gpu::Scope scope(kGpu);
  trip.frame.write(trip.expected);

  // Block b takes chunk b - ahead, which here wraps to b + 1. So no block takes chunk 0.
  Jobs without_first{job, nullptr, 1, job.count - 1};
  without_first.first.ahead = ~0U;
  launch_floats_encode(without_first, job.layout.chunk_bytes, {});
  EXPECT_EQ(load<std::int64_t>(end.read().data()), -1);
  EXPECT_TRUE(refuses<FormatError>("index", [&] { Frame::view(frame()); }));
  run_on_gpu(trip.run_of(0, job.count, Direction::kDecode), Direction::kDecode, {});
  EXPECT_EQ(load<Status>(trip.status.read().data()), Status::kBadIndex);

  // The failure does not outlive its launch.
  run_on_gpu(job, Direction::kEncode, {});
  EXPECT_EQ(load<std::int64_t>(end.read().data()), std::ssize(trip.expected));
  EXPECT_TRUE(frame() == trip.expected);
}

}  // namespace
}  // namespace widelane::test
