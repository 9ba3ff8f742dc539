// What a communicator does when a rank is late, silent, gone, or makes another call.
#include <sys/stat.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>

#include "ranks.hpp"

namespace widelane::test {
namespace {

using namespace std::chrono_literals;

class Faults : public Everywhere {};
WL_RUN_ON_EACH_DEVICE(Faults);
class FaultsOnGpu : public OnGpu {};

Sample numbers(std::int64_t rows = 2000) { return make_sample(DType::kBFloat16, {rows, 256}); }

std::vector<CollectiveOptions> every_path() {
  return {{Codec::raw(), {}, CollectivePath::kPieces},
          {Codec::lossless(), {}, CollectivePath::kPieces},
          {Codec::raw(), {}, CollectivePath::kDirect},
          {Codec::lossless(), {}, CollectivePath::kPieces, true}};
}

/// A sum that must fail: at once on the host, or once its stream has been waited for.
void expect_failed_sum(Rank& rank, const Sample& sample, CollectiveOptions options,
                       const std::string& cause) {
  const Placed own(rank.device, sample);
  options.stream = rank.stream;
  const auto sum = [&] {
    rank.all.all_reduce(own.view, own.view, Reduction::kSum, options);
    rank.finish();
    rank.all.check();
  };
  EXPECT_TRUE(refuses(cause, sum));
  // A call that finds the communicator failed does not start.
  EXPECT_TRUE(is_all_nan(sample.dtype, own.read()) || own.read() == sample.bytes);
  EXPECT_TRUE(refuses(cause, sum));
}

TEST_P(Faults, ASilentRankIsNamedAndItStaysFailedForAll) {
  for (const CollectiveOptions& options : every_path()) {
    for (const std::int64_t rows : {8, 2000}) {
      among(
          3, device(),
          [&](Rank& rank) {
            if (rank.index == 2) rank.meet();
            expect_failed_sum(rank, numbers(rows), options, "has not answered for 0.2 s");
            if (rank.index != 2) rank.meet();
          },
          0.2);
    }
  }
}

TEST_P(Faults, ALateRankGetsTheWholeTimeoutEachTime) {
  const Sample sample = numbers();
  among(
      2, device(),
      [&](Rank& rank) {
        const Placed own(device(), sample);
        for (CollectiveOptions options : every_path()) {
          options.stream = rank.stream;
          if (rank.index == 1) std::this_thread::sleep_for(700ms);
          rank.all.all_reduce(own.view, own.view, Reduction::kAverage, options);
        }
        rank.finish();
        rank.all.check();
        EXPECT_TRUE(own.read() == sample.bytes);
      },
      2);
}

TEST_P(Faults, AnotherCallIsShownWithBothSides) {
  for (const CollectiveOptions& options : every_path()) {
    for (const std::int64_t rows : {8, 2000}) {
      among(2, device(), [&](Rank& rank) {
        expect_failed_sum(rank, numbers(rows + rank.index), options, "the ranks disagree");
        for (const std::int64_t side : {rows, rows + 1}) {
          EXPECT_TRUE(refuses("all_reduce (sum) of bfloat16 [" + std::to_string(side) + ", 256]",
                              [&] { rank.all.check(); }));
        }
      });
    }
  }
}

TEST_P(Faults, AnExceptionInAProducerFailsAllRanks) {
  among(2, device(), [&](Rank& rank) {
    if (rank.index == 0)
      return expect_failed_sum(rank, numbers(), rank.by("lossless"), "rank 1 gave up: no memory");
    const Placed own(device(), numbers());
    const auto produce = [](std::int64_t rows) {
      if (rows > 1000) throw std::runtime_error("no memory");
    };
    EXPECT_TRUE(refuses<std::runtime_error>("no memory", [&] {
      rank.all.all_reduce(own.view, own.view, Reduction::kSum, rank.by("lossless"), {produce});
    }));
    rank.finish();
    EXPECT_TRUE(is_all_nan(DType::kBFloat16, own.read()));
  });
}

TEST_P(Faults, AKilledProcessIsNoticedLongBeforeTheTimeout) {
  for (const CollectiveOptions& options : every_path()) {
    const Rendezvous rendezvous;
    const pid_t child = fork();
    if (child == 0) {
      const Communicator all(rendezvous.address(), 1, 2);
      std::this_thread::sleep_for(300ms);
      raise(SIGKILL);
    }
    const auto stream = borrow_stream(device());
    Communicator all(rendezvous.address(), 0, 2, {.device = device()});
    std::barrier alone(1);
    Rank rank{all, 0, device(), *stream, alone};
    expect_failed_sum(rank, numbers(), options, "rank 1 has ended");
    waitpid(child, nullptr, 0);
  }
}

// The late rank's first sum finds the other's data, and only its first block learns of the failure.
// So that tensor has one block. In a larger one, the other blocks would write the right sum.
TEST_F(FaultsOnGpu, AGraphWritesNanFromTheFailureOn) {
  among(
      2, kGpu,
      [&](Rank& rank) {
        std::vector<Placed> tensors;
        for (const std::int64_t rows : {4, 200, 2000, 2000, 2000})
          tensors.emplace_back(kGpu, numbers(rows));
        const Graph graph(rank, [&] {
          std::size_t i = 0;
          for (const auto& options :
               {rank.by("raw", CollectivePath::kDirect), rank.by("raw", CollectivePath::kDirect),
                rank.by("raw"), rank.by("lossless"), rank.by("fixed:6")}) {
            const TensorView& view = tensors[i++].view;
            rank.all.all_reduce(view, view, Reduction::kSum, options);
          }
        });
        for (int launch = 0; launch < 4; ++launch) {
          for (const Placed& tensor : tensors) tensor.write(numbers(tensor.view.shape[0]).bytes);
          if (launch != 1 || rank.index == 0) graph.launch();
          rank.finish();
          if (launch != 1 || rank.index == 0) {
            for (const Placed& tensor : tensors)
              EXPECT_EQ(is_all_nan(DType::kBFloat16, tensor.read()), launch > 0) << launch;
          }
          rank.meet();
        }
        EXPECT_TRUE(refuses("rank 1 has not answered", [&] { rank.all.check(); }));
      },
      0.5);
}

TEST(Rendezvous, RanksWithOtherSettingsAreAllTold) {
  const Rendezvous rendezvous;
  const auto join = [&](int rank) {
    EXPECT_TRUE(refuses("the ranks disagree", [&] {
      const Communicator all(rendezvous.address(), rank, 2, {.piece_bytes = 4096U << rank});
    }));
  };
  const std::jthread other(join, 1);
  join(0);
}

TEST(Rendezvous, BadSettingsAndAMissingRankAreNamed) {
  const Rendezvous rendezvous;
  const auto join = [&](int rank, int ranks, CommunicatorOptions options) {
    return [=, &rendezvous] { const Communicator all(rendezvous.address(), rank, ranks, options); };
  };
  EXPECT_TRUE(refuses("2 to 8 ranks, not 9", join(0, 9, {})));
  EXPECT_TRUE(refuses("no rank 2 among 2", join(2, 2, {})));
  EXPECT_TRUE(refuses("above 0 seconds", join(0, 2, {0})));
  EXPECT_TRUE(refuses("piece_bytes", join(0, 2, {.piece_bytes = 1})));
  EXPECT_TRUE(refuses("rank 1 has not answered", join(0, 2, {0.05})));
  EXPECT_TRUE(refuses("already has a rank 0", join(0, 2, {})));
  EXPECT_TRUE(refuses("not the address", [] { Rendezvous::is_reachable("../../etc/passwd"); }));
}

TEST(Rendezvous, ItsMemoryIsPrivateAndGoesWithItsLastUser) {
  const auto mappings = [] {
    std::ifstream maps("/proc/self/maps");
    int count = 0;
    for (std::string line; std::getline(maps, line);)
      count += line.find("memfd:widelane") != std::string::npos ? 1 : 0;
    return count;
  };
  std::string address;
  {
    const Rendezvous rendezvous;
    address = rendezvous.address();
    EXPECT_TRUE(Rendezvous::is_reachable(address));
    EXPECT_FALSE(Rendezvous::is_reachable(address + "0"));
    const std::string descriptor =
        address.substr(0, address.rfind(':')).substr(address.find(':') + 1);
    using std::filesystem::perms;
    EXPECT_EQ(std::filesystem::status("/proc/self/fd/" + descriptor).permissions(),
              perms::owner_read | perms::owner_write);
  }
  EXPECT_FALSE(Rendezvous::is_reachable(address));
  among(2, Device::cpu(), [&](Rank& rank) {
    EXPECT_EQ(mappings(), 2);
    if (rank.index == 1) return;
    const pid_t child = fork();
    if (child == 0) _exit(mappings() == 0 && refuses("forked", [&] { rank.all.check(); }) ? 0 : 1);
    int status = 1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  });
  EXPECT_EQ(mappings(), 0);
}

}  // namespace
}  // namespace widelane::test
