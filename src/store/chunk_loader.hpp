// The chunks of one load on their way: reader threads fetch them from their tiers, and one more
// thread queues a transfer for each into the caller's KV cache.
//
// Only those transfers write the caller's memory, and stop() waits for them. A reader may be
// blocked on a server until its deadline, so the load does not wait for it. Readers are detached,
// and keep this object alive through a shared_ptr.
#pragma once

#include "store/requests.hpp"
#include "widelane/transfer.hpp"

namespace widelane::storage {

class ChunkLoader : public std::enable_shared_from_this<ChunkLoader> {
 public:
  enum class ChunkState { kPending, kRestored, kLost };

  struct Snapshot {
    std::vector<ChunkState> states;
    /// For each pending piece, the estimated seconds that its tier needs to read it. Otherwise 0.
    std::vector<double> seconds;
    /// Counts changes of state, so that wait() can tell whether the snapshot is out of date.
    u64 events;
  };

  ChunkLoader(Store::State& store, std::vector<Piece> pieces, const Destination& destination);

  /// Starts the threads. `from_the_back` reads the last piece first, for a load that recomputes
  /// from the front. If the caller has nothing to do meanwhile, it may do the whole load itself.
  void start(bool from_the_back);
  /// For the first `grace` seconds, the estimates use each tier's earlier speed. After that they
  /// use the speed that this load has measured.
  [[nodiscard]] Snapshot snapshot(double grace);
  /// Blocks until a piece's state differs from `seen`, or for `seconds` at most.
  void wait(const Snapshot& seen, double seconds);
  /// Cancels the reads and waits for the transfers, so the destination is not written after it
  /// returns. Rethrows a failure that no single chunk caused.
  void stop();

  /// After stop(), gives the tier that served a restored piece. The entry still holds the chunk if
  /// that is to be promoted to the nearer tiers.
  [[nodiscard]] const Piece& served(std::size_t i) const { return served_[i]; }

 private:
  /// The reads from one tier, which all of its reader threads share.
  struct Source {
    ReadProgress progress;
    u64 bytes = 0;
    double finished_at = 0;
  };

  void read(Level& level, const std::vector<std::size_t>& indices);
  /// Tries to read piece `i` from the tiers below the one that failed, and marks it lost otherwise.
  void recover(std::size_t i, const Level& failed);
  /// Blocks while the queue is full. Returns false if the chunk is missing, damaged or the wrong
  /// one.
  bool queue_for_decoding(std::size_t i, Level& level, Entry entry, const ReadResult& result);
  void set_state(std::size_t i, ChunkState state);
  /// Runs until stop(), or if it does not await readers, until the queued pieces are done.
  void decode(bool awaits_readers);
  [[nodiscard]] Transfer restore(const Piece& piece, const PagedKv& kv) const;
  /// Runs a step of restoring piece `i`. If that fails, the piece is lost, and this returns false.
  bool attempt(std::size_t i, const std::function<void()>& step);
  void retire(std::size_t i, ChunkState state);

  Store::State& store_;
  const std::vector<Piece> pieces_;
  const Destination& destination_;
  const Device device_;
  double started_at_ = 0;
  std::map<Level*, Source> sources_;
  ReadProgress recovery_;
  std::thread decoder_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<ChunkState> states_;
  std::vector<Piece> served_;
  std::deque<std::size_t> undecoded_;
  u64 undecoded_bytes_ = 0;
  /// Bytes of the decoded chunks that are kept for promotion, up to about the write buffer's size.
  u64 kept_bytes_ = 0;
  u64 events_ = 0;
  bool is_stopped_ = false;
  std::exception_ptr failure_;
};

}  // namespace widelane::storage
