// The ranks of a communicator as threads of a test, on the host or all on one GPU.
#pragma once

#include <barrier>
#include <thread>

#include "core/dtype.hpp"
#include "core/streams.hpp"
#include "samples.hpp"

namespace widelane::test {

struct Rank {
  Communicator& all;
  int index;
  Device device;
  Stream stream;
  std::barrier<>& barrier;

  void meet() const { barrier.arrive_and_wait(); }
  void finish() const { synchronize({device, stream}); }
  [[nodiscard]] CollectiveOptions by(const std::string& codec,
                                     CollectivePath path = CollectivePath::kPieces) const {
    return {Codec::parse(codec), stream, path};
  }
};

/// A sample in a device's memory, `skew` bytes from an aligned address.
struct Placed {
  Placed(Device device, const Sample& sample, std::size_t skew = 0)
      : memory(device, sample.bytes.size() + skew), view(memory.like(sample.view())), skew_(skew) {
    view.data = memory.data() + skew;
    write(sample.bytes);
  }

  void write(Bytes bytes) const {
    bytes.insert(bytes.begin(), skew_, std::byte{});
    memory.write(bytes);
  }
  [[nodiscard]] Bytes read() const {
    const Bytes all = memory.read();
    return {all.begin() + static_cast<std::ptrdiff_t>(skew_), all.end()};
  }

  Buffer memory;
  TensorView view;

 private:
  std::size_t skew_;
};

/// Captures what `queue` puts on the rank's stream. All ranks make theirs together.
class Graph {
 public:
  Graph(Rank& rank, const std::function<void()>& queue) : rank_(rank) {
    const Stream own = rank.stream;
    rank.meet();
    launch = gpu::capture(
        [&](Stream captured) {
          rank.stream = captured;
          queue();
        },
        own);
    rank.stream = own;
    rank.meet();
  }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() { rank_.meet(); }

  std::function<void()> launch;

 private:
  Rank& rank_;
};

/// Small pieces give a small tensor more rounds than an outbox has slots.
inline constexpr std::size_t kTestPieceBytes = 64 << 10;

inline void among(int ranks, Device device, const std::function<void(Rank&)>& body,
                  double timeout = 20, std::size_t piece_bytes = kTestPieceBytes) {
  const Rendezvous rendezvous;
  std::barrier barrier(ranks);
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int index = 0; index < ranks; ++index) {
    threads.emplace_back([&, index] {
      const gpu::Scope scope(device);
      const auto stream = borrow_stream(device);
      Communicator all(rendezvous.address(), index, ranks, {timeout, device, piece_bytes});
      Rank rank{all, index, device, *stream, barrier};
      // Pinning and freeing memory wait for the whole GPU, so no rank may be in a call meanwhile.
      rank.meet();
      try {
        body(rank);
      } catch (const Error& error) {
        ADD_FAILURE() << "rank " << index << ": " << error.what();
        all.abort(error.what());
        barrier.arrive_and_drop();
        return;
      }
      rank.finish();
      rank.meet();
    });
  }
}

inline bool is_all_nan(DType dtype, const Bytes& bytes) {
  return std::ranges::all_of(to_floats(dtype, bytes), [](float value) { return value != value; });
}

}  // namespace widelane::test
