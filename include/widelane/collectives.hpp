// Collectives among 2 to 8 ranks of one host, which are processes or threads. Data crosses shared
// host memory, so the GPUs need no peer-to-peer path.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "widelane/codec.hpp"
#include "widelane/tensor.hpp"

namespace widelane {

inline constexpr int kMaxRanks = 8;
/// The largest tensor that CollectivePath::kDirect takes.
inline constexpr std::size_t kMaxDirectBytes = 1 << 20;
/// Below this, CollectivePath::kBySize codes nothing: on PCIe 4 that takes longer than it saves.
inline constexpr std::size_t kLeastCodedCollectiveBytes = 2 << 20;

/// The shared memory in which the ranks of one communicator meet. One rank makes it, gives its
/// address to the others, and keeps it until its own Communicator has been constructed.
///
/// The memory has no name in any file system. Only its owner's processes can open it, and it is
/// gone with the last rank.
class WIDELANE_API Rendezvous {
 public:
  Rendezvous();
  ~Rendezvous();
  Rendezvous(const Rendezvous&) = delete;
  Rendezvous& operator=(const Rendezvous&) = delete;

  [[nodiscard]] const std::string& address() const { return address_; }
  /// Whether this process can open it. One on another host, or in another container, cannot.
  static bool is_reachable(std::string_view address);

 private:
  int descriptor_;
  std::string address_;
};

struct CommunicatorOptions {
  /// How long a rank waits for another, counted from when its stream reaches the wait.
  double timeout_seconds = 600;
  /// The GPU to prepare now. Otherwise the first call on a GPU does that, and cannot be captured.
  Device device{};
  /// The most bytes of a tensor in one message, from 4 KiB to 16 MiB. All ranks give the same. The
  /// default, 0, is 8 MiB for two ranks, 2 MiB for three or four, and 1 MiB for more.
  std::size_t piece_bytes = 0;
};

/// Floats of up to 32 bits are combined in float32, in rank order, and are rounded once.
enum class Reduction : std::uint8_t { kSum, kAverage, kProduct, kMin, kMax };

enum class CollectivePath : std::uint8_t {
  /// kDirect for a small tensor, raw pieces for one too small to gain by coding, else kPieces.
  kBySize,
  /// One kernel writes and reads host memory, uncoded. It has the least latency. It takes queued
  /// all_gather() calls, and sums and averages by all_reduce() of bfloat16, float16 and float32.
  /// Any other call that asks for it, or a larger one, goes as raw pieces.
  kDirect,
  /// Copy engines carry pieces, which are coded while others travel.
  kPieces,
};

/// All ranks of a call give the same options, but for the stream.
struct CollectiveOptions {
  /// Any that runs_in_graph(), or `auto`, which is lossless here. A lossy codec changes only
  /// bfloat16, float16 and float32, and no reduction but a sum or an average. The rest go
  /// losslessly.
  Codec codec = Codec::lossless();
  Stream stream{};
  CollectivePath path = CollectivePath::kBySize;
  /// Whether the host waits for the other ranks and for the result, so that the GPU never waits.
  /// Calls on host tensors always do. Ranks may mix host and GPU tensors only in blocking calls.
  bool blocking = false;
};

struct AllReduceHooks {
  /// Called with rising counts, before the first `rows` rows of the input are read. It queues the
  /// work that computes them on the call's stream, so that they travel while later rows are
  /// computed. A row is a run along the last axis.
  std::function<void(std::int64_t rows)> produce{};
  /// If not null, memory like the input's that receives what this rank's lossy coding lost, for
  /// error feedback. The results plus every rank's `lost` are the exact sum, but for rounding.
  void* lost = nullptr;
};

/// What this rank has queued, but for empty tensors. A call in a CUDA graph counts once, when it is
/// captured.
struct CollectiveCounts {
  std::uint64_t direct_calls = 0, raw_calls = 0, lossless_calls = 0, lossy_calls = 0;
  std::uint64_t tensor_bytes = 0;
};

/// One rank's end. Every rank makes the same collective calls in the same order, on dense tensors
/// of one dtype and shape. Every rank that receives a result gets the same bits, so a lossy codec
/// changes a rank's own part too. An output may be the very memory of the input that it replaces.
///
/// On a GPU a call only queues work on its stream, and a CUDA graph can capture it. Calls run in
/// the order in which they were made, whatever their streams. The caller must order a graph's
/// launch with other calls itself, and must not launch it once the communicator is gone.
///
/// If a rank ends, is silent for the timeout or makes another call, the communicator fails on all
/// ranks, for good. Work that is queued then ends, and writes NaN (zero if the dtype has none)
/// wherever it has no right result. Later calls throw, as check() does.
///
/// Transfers in each direction between two ranks are ordered only among themselves, so threads may
/// make them beside each other and beside collectives.
///
/// Ranks that share both a process and a GPU, as in a test, can hold up each other's streams. They
/// need blocking calls, or else CUDA_DEVICE_MAX_CONNECTIONS=32 and their own kernels loaded.
class WIDELANE_API Communicator {
 public:
  /// Waits for all ranks, and throws on each if their settings differ.
  Communicator(std::string_view address, int rank, int ranks,
               const CommunicatorOptions& options = {});
  /// Waits for this rank's queued calls.
  ~Communicator();
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  [[nodiscard]] int rank() const;
  [[nodiscard]] int ranks() const;

  void all_reduce(const TensorView& input, const TensorView& output, Reduction reduction,
                  const CollectiveOptions& options = {}, const AllReduceHooks& hooks = {});
  /// Rank r's output combines inputs[r] of all ranks.
  void reduce_scatter(std::span<const TensorView> inputs, const TensorView& output,
                      Reduction reduction, const CollectiveOptions& options = {});
  /// outputs[r] receives rank r's input.
  void all_gather(const TensorView& input, std::span<const TensorView> outputs,
                  const CollectiveOptions& options = {});
  /// inputs[r] goes to rank r, and outputs[r] comes from it.
  void all_to_all(std::span<const TensorView> inputs, std::span<const TensorView> outputs,
                  const CollectiveOptions& options = {});
  void broadcast(const TensorView& tensor, int root, const CollectiveOptions& options = {});
  /// A send of more than a few pieces holds up its stream until the receiver takes them. The first
  /// transfer each way between two ranks allocates, and cannot be captured.
  void send(const TensorView& tensor, int to, const CollectiveOptions& options = {});
  void receive(const TensorView& tensor, int from, const CollectiveOptions& options = {});

  /// Throws the cause if the communicator has failed. It only reads host memory, so call it after
  /// waiting for a stream or a graph, before its results are used.
  void check() const;
  /// Fails the communicator on all ranks, unless it has failed already.
  void abort(std::string_view reason);
  [[nodiscard]] CollectiveCounts counts() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace widelane
