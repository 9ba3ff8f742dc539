// What the collectives compute. collectives_faults_test.cpp has what they do when a rank fails.
#include <cmath>
#include <cstdlib>

#include "ranks.hpp"

namespace widelane::test {
namespace {

class Collectives : public Everywhere {};
WL_RUN_ON_EACH_DEVICE(Collectives);
class CollectivesOnGpu : public OnGpu {};

struct Case {
  DType dtype;
  Shape shape;
};

const std::vector<Case> kCases = {
    {DType::kBFloat16, {3, 700, 256}}, {DType::kFloat16, {333, 100}}, {DType::kFloat32, {200'001}},
    {DType::kBFloat16, {2, 40'000}},   {DType::kFloat32, {5}},        {DType::kBFloat16, {}},
    {DType::kFloat32, {0, 4}}};

Sample term(const Case& of, int seed, Pattern pattern = Pattern::kChannels) {
  return make_sample(of.dtype, of.shape, pattern, 1 + seed);
}

/// The sum in float32, in the order of the terms.
Bytes sum_of(const std::vector<Sample>& terms, float divisor = 1) {
  const Sample& like = terms[0];
  std::vector<float> totals = to_floats(like.dtype, like.bytes);
  for (std::size_t i = 1; i < terms.size(); ++i)
    std::ranges::transform(totals, to_floats(like.dtype, terms[i].bytes), totals.begin(),
                           std::plus());
  for (float& total : totals) total /= divisor;
  return from_floats(like.dtype, like.shape, totals).bytes;
}

std::vector<Sample> terms_of(const Case& of, int ranks, int first_seed = 0) {
  std::vector<Sample> terms;
  terms.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) terms.push_back(term(of, first_seed + rank));
  return terms;
}

double error_of(DType dtype, const Bytes& found, const Bytes& wanted) {
  return relative_error(to_floats(dtype, found), to_floats(dtype, wanted));
}

struct Row {
  Row(Device device, const std::vector<Sample>& samples) {
    for (const Sample& sample : samples) views.push_back(tensors.emplace_back(device, sample).view);
  }

  std::vector<Placed> tensors;
  std::vector<TensorView> views;
};

TEST_P(Collectives, ExactSumsAreTheFloat32SumInRankOrder) {
  for (const int ranks : {2, 3, 4}) {
    among(ranks, device(), [&](Rank& rank) {
      for (const Case& of : kCases) {
        const std::vector<Sample> terms = terms_of(of, ranks);
        const Bytes sum = sum_of(terms);
        for (const auto& options : {rank.by("raw"), rank.by("lossless"), rank.by("bounded:0"),
                                    rank.by("fixed:4", CollectivePath::kDirect)}) {
          SCOPED_TRACE(describe(of.dtype, of.shape) + " by " + options.codec.spec());
          // One rank's memory is misaligned, which must not change the path that it takes.
          const Placed own(device(), terms[rank.index], rank.index == 1 ? 4 : 0);
          const Placed out(device(), terms[0]);
          rank.all.all_reduce(own.view, out.view, Reduction::kAverage, options);
          rank.all.all_reduce(own.view, own.view, Reduction::kSum, options);
          rank.finish();
          EXPECT_TRUE(out.read() == sum_of(terms, ranks));
          EXPECT_TRUE(own.read() == sum);
        }
      }
      EXPECT_GT(rank.all.counts().lossless_calls, 20);
      EXPECT_EQ(rank.all.counts().lossy_calls, 0);
      EXPECT_EQ(rank.all.counts().direct_calls > 0, device().is_cuda());
    });
  }
}

TEST_P(Collectives, LossySumsHaveTheSameBitsOnAllRanksAndReportWhatTheyLost) {
  for (const int ranks : {2, 3}) {
    for (const Case& of : {kCases[0], kCases[1], kCases[2]}) {
      for (const char* codec : {"fixed:4", "bounded:0.05"}) {
        const std::vector<Sample> terms = terms_of(of, ranks);
        std::vector<Sample> parts(1 + ranks, terms[0]);
        std::vector<Bytes> results(ranks);
        among(ranks, device(), [&](Rank& rank) {
          const Placed own(device(), terms[rank.index]);
          const Placed lost(device(), terms[0]);
          rank.all.all_reduce(own.view, own.view, Reduction::kSum, rank.by(codec),
                              {.lost = lost.view.data});
          rank.finish();
          results[rank.index] = own.read();
          parts[1 + rank.index].bytes = lost.read();
        });
        SCOPED_TRACE(describe(of.dtype, of.shape) + " by " + codec);
        EXPECT_EQ(std::ranges::count(results, results[0]), ranks);
        const double error = error_of(of.dtype, results[0], sum_of(terms));
        EXPECT_GT(error, 0);
        EXPECT_LT(error, 0.2);
        parts[0].bytes = results[0];
        const double rounding = of.dtype == DType::kBFloat16 ? 4e-3 : 1e-3;
        EXPECT_LT(error_of(of.dtype, sum_of(parts), sum_of(terms)), rounding);
      }
    }
  }
}

void expect_every_exchange(Rank& rank, const Case& of, const CollectiveOptions& options) {
  SCOPED_TRACE(describe(of.dtype, of.shape) + " by " + options.codec.spec());
  const int ranks = rank.all.ranks();
  // Rank r's tensor for rank s has the seed 10 r + s.
  const std::vector<Sample> own = terms_of(of, ranks, 10 * rank.index);
  std::vector<Sample> arriving;
  arriving.reserve(ranks);
  for (int from = 0; from < ranks; ++from) arriving.push_back(term(of, 10 * from + rank.index));
  const Row inputs(rank.device, own);
  const Row gathered(rank.device, own);
  const Placed sum(rank.device, own[0]);
  const Placed broadcast(rank.device, own[0]);
  rank.all.reduce_scatter(inputs.views, sum.view, Reduction::kSum, options);
  rank.all.all_gather(gathered.views[rank.index], gathered.views, options);
  rank.all.all_to_all(inputs.views, inputs.views, options);
  rank.all.broadcast(broadcast.view, 1, options);
  rank.finish();
  EXPECT_TRUE(sum.read() == sum_of(arriving));
  EXPECT_TRUE(broadcast.read() == term(of, 10).bytes);
  for (int from = 0; from < ranks; ++from) {
    EXPECT_TRUE(inputs.tensors[from].read() == arriving[from].bytes);
    EXPECT_TRUE(gathered.tensors[from].read() == term(of, 11 * from).bytes);
  }
}

TEST_P(Collectives, EveryOtherCollectiveDeliversItsBits) {
  for (const int ranks : {2, 3}) {
    among(ranks, device(), [&](Rank& rank) {
      for (const Case& of : kCases) {
        for (const auto& options :
             {rank.by("raw"), rank.by("lossless"), rank.by("raw", CollectivePath::kDirect)})
          expect_every_exchange(rank, of, options);
      }
    });
  }
}

TEST_P(Collectives, ALossyGatherOrBroadcastChangesTheSendersCopyToo) {
  std::vector<Bytes> gathered(3);
  std::vector<Bytes> broadcast(3);
  const std::vector<Sample> terms = terms_of(kCases[0], 3);
  among(3, device(), [&](Rank& rank) {
    const Placed own(device(), terms[rank.index]);
    const Row all(device(), terms);
    rank.all.all_gather(own.view, all.views, rank.by("fixed:6"));
    rank.all.broadcast(own.view, 2, rank.by("fixed:6"));
    rank.finish();
    gathered[rank.index] = all.tensors[2].read();
    broadcast[rank.index] = own.read();
  });
  EXPECT_EQ(std::ranges::count(gathered, gathered[0]), 3);
  EXPECT_EQ(std::ranges::count(broadcast, gathered[0]), 3);
  EXPECT_NEAR(error_of(DType::kBFloat16, gathered[0], terms[2].bytes), 0.02, 0.019);
}

template <class T>
void expect_reduction(Rank& rank, DType dtype, Reduction reduction, std::array<T, 3> terms,
                      T wanted) {
  const auto filled = [&](T value) {
    const std::vector<T> values(40'001, value);
    const auto bytes = std::as_bytes(std::span(values));
    return Sample{dtype, {40'001}, {bytes.begin(), bytes.end()}};
  };
  const Placed own(rank.device, filled(terms[rank.index]));
  // A lossy codec must leave all of these exact.
  rank.all.all_reduce(own.view, own.view, reduction, rank.by("fixed:2"));
  rank.finish();
  EXPECT_TRUE(own.read() == filled(wanted).bytes)
      << name_of(dtype) << " " << static_cast<int>(reduction);
}

TEST_P(Collectives, OtherReductionsAndDTypes) {
  among(3, device(), [&](Rank& rank) {
    using enum Reduction;
    expect_reduction<std::int64_t>(rank, DType::kInt64, kSum, {1LL << 60, -7, 3}, (1LL << 60) - 4);
    expect_reduction<std::int8_t>(rank, DType::kInt8, kSum, {100, 100, 1}, -55);
    expect_reduction<std::int8_t>(rank, DType::kInt8, kMin, {100, -100, 1}, -100);
    expect_reduction<u8>(rank, DType::kUInt8, kMax, {100, 200, 1}, 200);
    expect_reduction<std::int32_t>(rank, DType::kInt32, kProduct, {-3, 5, 7}, -105);
    expect_reduction<u8>(rank, DType::kBool, kSum, {1, 0, 1}, 1);
    expect_reduction<u8>(rank, DType::kBool, kProduct, {1, 0, 1}, 0);
    expect_reduction<double>(rank, DType::kFloat64, kAverage, {1e-9, 1, 2}, (1e-9 + 1 + 2) / 3);
    expect_reduction<float>(rank, DType::kFloat32, kMax, {0.1F, 0.3F, 0.2F}, 0.3F);
    expect_reduction<u16>(rank, DType::kFloat16, kMin, {0x3C00, 0x7C01, 0}, 0x7E00);
    expect_reduction<u16>(rank, DType::kFloat16, kProduct, {0x7BFF, 0xFBFF, 0x3C00}, 0xFC00);
    expect_reduction<std::array<float, 2>>(rank, DType::kComplex64, kSum,
                                           {{{1, 2}, {3, 4}, {5, 6}}}, {9, 12});
  });
}

TEST_P(Collectives, AnOverflowOrANanReachesEveryRankWithTheSameBits) {
  for (const Pattern pattern : {Pattern::kSpecials, Pattern::kRandomBytes}) {
    const Case of{DType::kFloat16, {64, 512}};
    std::vector<Bytes> results;
    std::mutex mutex;
    for (const Device place : {Device::cpu(), device()}) {
      among(2, place, [&](Rank& rank) {
        for (const auto& options :
             {rank.by("raw"), rank.by("lossless"), rank.by("raw", CollectivePath::kDirect)}) {
          const Placed own(place, term(of, rank.index, pattern));
          rank.all.all_reduce(own.view, own.view, Reduction::kSum, options);
          rank.finish();
          const Bytes result = own.read();
          const std::lock_guard lock(mutex);
          results.push_back(result);
        }
      });
    }
    EXPECT_EQ(std::ranges::count(results, results[0]), 12);
    const std::vector<float> a = to_floats(of.dtype, term(of, 0, pattern).bytes);
    const std::vector<float> b = to_floats(of.dtype, term(of, 1, pattern).bytes);
    const std::vector<float> found = to_floats(of.dtype, results[0]);
    for (std::size_t i = 0; i < found.size(); ++i) {
      ASSERT_EQ(std::isnan(found[i]), std::isnan(a[i] + b[i]));
      ASSERT_EQ(std::isinf(found[i]), std::abs(a[i] + b[i]) >= 65520);
    }
  }
}

TEST_P(Collectives, FramesOfAnyLengthFollowEachOther) {
  const Case of{DType::kBFloat16, {4096, 128}};
  among(3, device(), [&](Rank& rank) {
    // After zeros, the prediction is far too short for what follows.
    for (const Pattern pattern : {Pattern::kZeros, Pattern::kZeros, Pattern::kRandomBytes,
                                  Pattern::kZeros, Pattern::kSparse, Pattern::kChannels}) {
      const Placed own(device(), term(of, rank.index, pattern));
      const Row all(device(), terms_of(of, 3));
      for (int i = 0; i < 3; ++i) rank.all.all_gather(own.view, all.views, rank.by("lossless"));
      rank.finish();
      for (int from = 0; from < 3; ++from)
        EXPECT_TRUE(all.tensors[from].read() == term(of, from, pattern).bytes);
    }
  });
}

TEST_P(Collectives, RowsAreAskedForBeforeTheyAreRead) {
  for (const int ranks : {2, 3}) {
    const std::vector<Sample> terms = terms_of(kCases[0], ranks);
    among(ranks, device(), [&](Rank& rank) {
      const Placed source(device(), terms[rank.index]);
      const Placed own(device(), term(kCases[0], 0, Pattern::kRandomBytes));
      std::int64_t done = 0;
      int calls = 0;
      const auto produce = [&](std::int64_t rows) {
        const std::int64_t at = std::exchange(done, rows) * 512;
        if (device().is_cuda()) {
          gpu::copy(own.memory.data() + at, source.memory.data() + at, rows * 512 - at,
                    rank.stream);
        } else {
          std::copy_n(source.memory.data() + at, rows * 512 - at, own.memory.data() + at);
        }
        ++calls;
      };
      rank.all.all_reduce(own.view, own.view, Reduction::kSum, rank.by("lossless"), {produce});
      rank.finish();
      EXPECT_EQ(done, 2100);
      EXPECT_GE(calls, 5);
      EXPECT_TRUE(own.read() == sum_of(terms));
    });
  }
}

TEST_P(Collectives, ThreadsTransferBesideCollectivesWithDelaysInjected) {
  const Case of{DType::kFloat32, {160'000}};
  const std::vector<Sample> terms = terms_of(of, 4);
  among(2, device(), [&](Rank& rank) {
    const int peer = 1 - rank.index;
    const auto dawdle = [](std::minstd_rand& random) {
      if (random() % 3 == 0)
        std::this_thread::sleep_for(std::chrono::microseconds(random() % 4000));
    };
    const auto transfer = [&](bool sends) {
      const gpu::Scope scope(device());
      const auto stream = borrow_stream(device());
      std::minstd_rand random(1 + 2 * rank.index + (sends ? 1 : 0));
      for (int i = 0; i < 30; ++i) {
        const Placed own(device(), terms[sends ? i % 4 : 3 - i % 4]);
        const CollectiveOptions options{Codec::parse(i % 3 == 0 ? "raw" : "lossless"), *stream,
                                        CollectivePath::kPieces, i < 2 || random() % 2 == 0};
        dawdle(random);
        if (sends) {
          rank.all.send(own.view, peer, options);
        } else {
          rank.all.receive(own.view, peer, options);
        }
        synchronize({device(), *stream});
        EXPECT_TRUE(own.read() == terms[i % 4].bytes);
      }
    };
    // The first transfers allocate, which must not happen while a rank on the same GPU waits.
    const Placed first(device(), terms[0]);
    CollectiveOptions blocking = rank.by("raw");
    blocking.blocking = true;
    for (const int sender : {0, 1}) {
      if (sender == rank.index) {
        rank.all.send(first.view, peer, blocking);
      } else {
        rank.all.receive(first.view, peer, blocking);
      }
    }
    rank.meet();
    const std::jthread sending(transfer, true);
    const std::jthread receiving(transfer, false);
    std::minstd_rand random(7 + rank.index);
    for (int i = 0; i < 30; ++i) {
      const Placed own(device(), terms[rank.index + i % 3]);
      rank.all.all_reduce(own.view, own.view, Reduction::kSum, rank.by("lossless"),
                          {[&](std::int64_t) { dawdle(random); }});
      rank.finish();
      EXPECT_TRUE(own.read() == sum_of({terms[i % 3], terms[1 + i % 3]}));
    }
  });
}

TEST_P(Collectives, BadArgumentsAreRefusedAndLeaveItUsable) {
  among(2, device(), [&](Rank& rank) {
    Communicator& all = rank.all;
    const Placed own(device(), from_floats(DType::kFloat32, {2, 2}, {1, 2, 3, 4}));
    const TensorView view = own.view;
    const auto sum = [&](const TensorView& in, const TensorView& out, const char* codec = "raw") {
      return [=, &rank] { rank.all.all_reduce(in, out, Reduction::kSum, rank.by(codec)); };
    };
    const TensorView head{view.data, DType::kFloat32, {3}, device()};
    const TensorView tail{own.memory.data() + 4, DType::kFloat32, {3}, device()};
    const TensorView eight{view.data, DType::kFloat8E4M3, {3}, device()};
    EXPECT_TRUE(refuses("must be alike", sum(view, head)));
    EXPECT_TRUE(refuses("overlaps", sum(head, tail)));
    EXPECT_TRUE(
        refuses("contiguous", sum({view.data, view.dtype, view.shape, device(), {1, 2}}, view)));
    EXPECT_TRUE(refuses("cannot carry a collective", sum(view, view, "video:22")));
    EXPECT_TRUE(refuses("sum of tensors of float8_e4m3fn", sum(eight, eight)));
    EXPECT_TRUE(refuses("each of 2 ranks, not 1", [&] { all.all_gather(view, {&view, 1}); }));
    EXPECT_TRUE(refuses("not another rank", [&] { all.send(view, rank.index); }));
    EXPECT_TRUE(refuses("rank 2 is not a rank", [&] { all.broadcast(view, 2); }));
    sum(view, view)();
    rank.finish();
    EXPECT_EQ(to_floats(DType::kFloat32, own.read()), (std::vector<float>{2, 4, 6, 8}));
  });
}

TEST_F(CollectivesOnGpu, BlockingCallsMixHostAndGpuTensors) {
  const std::vector<Sample> terms = terms_of(kCases[0], 3);
  std::vector<Bytes> lossy(3);
  among(3, kGpu, [&](Rank& rank) {
    for (const char* codec : {"raw", "lossless", "fixed:5"}) {
      const Placed own(rank.index == 1 ? Device::cpu() : kGpu, terms[rank.index]);
      CollectiveOptions options = rank.by(codec);
      options.blocking = true;
      rank.all.all_reduce(own.view, own.view, Reduction::kSum, options);
      lossy[rank.index] = own.read();
      EXPECT_EQ(own.read() == sum_of(terms), !options.codec.is_lossy());
    }
  });
  EXPECT_EQ(std::ranges::count(lossy, lossy[0]), 3);
}

TEST_F(CollectivesOnGpu, FullPiecesOfTheDefaultSize) {
  const Case of{DType::kBFloat16, {5000, 4096}};
  for (const int ranks : {2, 4}) {
    const std::vector<Sample> terms = terms_of(of, ranks);
    const Bytes sum = sum_of(terms);
    among(
        ranks, kGpu,
        [&](Rank& rank) {
          const Placed own(kGpu, terms[rank.index]);
          const Placed out(kGpu, terms[0]);
          for (const char* codec : {"lossless", "fixed:8", "raw"}) {
            rank.all.all_reduce(own.view, out.view, Reduction::kSum,
                                rank.by(codec, CollectivePath::kBySize));
            rank.finish();
            const double most = Codec::parse(codec).is_lossy() ? 0.02 : 0;
            EXPECT_LE(error_of(of.dtype, out.read(), sum), most) << codec;
          }
        },
        20, 0);
  }
}

TEST_F(CollectivesOnGpu, CallsOnDifferentStreamsRunInOrder) {
  const std::vector<Sample> terms = terms_of(kCases[0], 2);
  among(2, kGpu, [&](Rank& rank) {
    const auto second = borrow_stream(kGpu);
    const Placed own(kGpu, terms[rank.index]);
    for (int i = 0; i < 20; ++i) {
      CollectiveOptions options = rank.by("lossless");
      if (i % 2 == 0) options.stream = *second;
      rank.all.all_reduce(own.view, own.view, i == 0 ? Reduction::kSum : Reduction::kAverage,
                          options);
    }
    rank.finish();
    EXPECT_TRUE(own.read() == sum_of(terms));
  });
}

// The small sums build up totals of whole numbers, so one wrong word anywhere is still wrong at the
// end. The large ones among them alternate between incompressible, blank and ordinary data.
TEST_F(CollectivesOnGpu, AHundredThousandSumsInAGraph) {
  constexpr int kInGraph = 100;
  constexpr int kLaunches = 1000;
  const Case large{DType::kBFloat16, {1024, 128}};
  const auto whole_numbers = [](std::int64_t count, int seed) {
    std::vector<float> values(count);
    for (std::int64_t i = 0; i < count; ++i) values[i] = static_cast<float>((i * 7 + seed) % 5);
    return from_floats(DType::kFloat32, {count}, values);
  };
  std::vector<Bytes> wanted;
  for (const Pattern pattern : {Pattern::kRandomBytes, Pattern::kZeros, Pattern::kChannels}) {
    among(2, Device::cpu(), [&](Rank& rank) {
      const Placed own(Device::cpu(), term(large, rank.index, pattern));
      rank.all.all_reduce(own.view, own.view, Reduction::kSum, rank.by("raw"));
      if (rank.index == 0) wanted.push_back(own.read());
    });
  }
  among(2, kGpu, [&](Rank& rank) {
    // Rank 0 carries a running total, to which rank 1 adds its term in each sum.
    std::vector<Placed> totals;
    std::vector<Placed> dumps;
    for (const std::int64_t count : {2048, 30'001}) {
      totals.emplace_back(kGpu, whole_numbers(count, rank.index));
      dumps.emplace_back(kGpu, whole_numbers(count, 0));
    }
    const Placed input(kGpu, term(large, 0));
    const Placed output(kGpu, term(large, 0));
    const Graph graph(rank, [&] {
      for (int i = 0; i < kInGraph - 2; ++i) {
        const Placed& own = totals[i % 2];
        rank.all.all_reduce(own.view, rank.index == 0 ? own.view : dumps[i % 2].view,
                            Reduction::kSum, rank.by("lossless", CollectivePath::kBySize));
        if (i % 49 == 0)
          rank.all.all_reduce(input.view, output.view, Reduction::kSum, rank.by("lossless"));
      }
    });
    const std::array inputs{term(large, rank.index, Pattern::kRandomBytes),
                            term(large, rank.index, Pattern::kZeros), term(large, rank.index)};
    std::minstd_rand random(1 + rank.index);
    for (int launch = 0; launch < kLaunches; ++launch) {
      input.write(inputs[launch % 3].bytes);
      if (random() % 8 == 0)
        std::this_thread::sleep_for(std::chrono::microseconds(random() % 2000));
      graph.launch();
      rank.finish();
      rank.all.check();
      ASSERT_TRUE(output.read() == wanted[launch % 3]) << launch;
    }
    for (std::size_t i = 0; i < totals.size(); ++i) {
      const std::int64_t count = totals[i].view.shape[0];
      std::vector<float> total = to_floats(DType::kFloat32, whole_numbers(count, 0).bytes);
      const std::vector<float> added = to_floats(DType::kFloat32, whole_numbers(count, 1).bytes);
      for (std::int64_t k = 0; k < count; ++k)
        total[k] += added[k] * (kInGraph - 2) / 2 * kLaunches;
      EXPECT_EQ(to_floats(DType::kFloat32, (rank.index == 0 ? totals : dumps)[i].read()), total);
    }
  });
}

TEST_F(CollectivesOnGpu, EveryCollectiveRunsInAGraph) {
  const Case of{DType::kBFloat16, {3, 700, 256}};
  among(3, kGpu, [&](Rank& rank) {
    const Row inputs(kGpu, terms_of(of, 3));
    const Row outputs(kGpu, terms_of(of, 3));
    const Placed sum(kGpu, term(of, 0));
    const Placed lossy(kGpu, term(of, 0));
    const Graph graph(rank, [&] {
      rank.all.all_reduce(inputs.views[0], lossy.view, Reduction::kSum, rank.by("fixed:6"));
      rank.all.broadcast(inputs.views[1], 2, rank.by("lossless"));
      rank.all.reduce_scatter(inputs.views, sum.view, Reduction::kSum, rank.by("lossless"));
      rank.all.all_gather(sum.view, outputs.views, rank.by("raw"));
      rank.all.all_to_all(outputs.views, outputs.views, rank.by("lossless"));
    });
    for (int launch = 0; launch < 3; ++launch) {
      const std::vector<Sample> terms = terms_of(of, 3, 10 * launch);
      for (const Placed& input : inputs.tensors) input.write(terms[rank.index].bytes);
      graph.launch();
      rank.finish();
      const Bytes wanted = rank.index == 1 ? sum_of({terms[2], terms[2], terms[2]}) : sum_of(terms);
      for (const Placed& output : outputs.tensors) EXPECT_TRUE(output.read() == wanted);
      EXPECT_NEAR(error_of(of.dtype, lossy.read(), sum_of(terms)), 0.03, 0.029);
    }
  });
}

// Eight ranks have more streams than a GPU has hardware queues, so on one GPU only blocking calls
// are safe. The streams stay in their pool, so this suite runs last.
class EightRanks : public Everywhere {};
WL_RUN_ON_EACH_DEVICE(EightRanks);

TEST_P(EightRanks, GetExactResults) {
  among(kMaxRanks, device(), [&](Rank& rank) {
    CollectiveOptions options = rank.by("lossless");
    options.blocking = true;
    for (const Case& of : kCases) {
      const std::vector<Sample> terms = terms_of(of, kMaxRanks);
      const Placed own(device(), terms[rank.index]);
      rank.all.all_reduce(own.view, own.view, Reduction::kSum, options);
      EXPECT_TRUE(own.read() == sum_of(terms));
    }
    expect_every_exchange(rank, kCases[1], options);
  });
}

}  // namespace
}  // namespace widelane::test

// Ranks that share a GPU and a process wait for each other on its streams. So no two streams may
// share a hardware queue.
int main(int argc, char** argv) {
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
  setenv("CUDA_DEVICE_MAX_COPY_CONNECTIONS", "32", 1);
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
