// The chunks of one load on their way: threads read them from their tiers, and others decode them.
//
// Only the decoders touch the caller's memory, and the load waits for those. A reader may be stuck
// on a server until its deadline, so it is left behind, and shares only this object.
#pragma once

#include "store/loading.hpp"

namespace widelane::storage {

class ChunkLoader : public std::enable_shared_from_this<ChunkLoader> {
 public:
  enum class ChunkState { kPending, kRestored, kLost };

  struct Snapshot {
    std::vector<ChunkState> states;
    /// For each awaited piece, the seconds that it will still take of its tier's time.
    std::vector<double> seconds;
    u64 events;
  };

  ChunkLoader(Store::State& store, std::vector<Piece> pieces, const Destination& destination);

  void start(bool from_the_back);
  /// Until `grace` seconds have passed, a tier is taken to be as fast as it was.
  [[nodiscard]] Snapshot snapshot(double grace);
  /// For a piece's fate to change after `seen` was taken, or for so long.
  void wait(const Snapshot& seen, double seconds);
  /// Once it returns, the destination is not written again. Throws what a decoder could not blame
  /// on a chunk.
  void stop();

  /// After stop(): the tier that served a restored piece, and its chunk if that is to move up.
  [[nodiscard]] const Piece& served(std::size_t i) const { return served_[i]; }

 private:
  struct Source {
    ReadProgress progress;
    u64 bytes = 0;
    double finished_at = 0;
  };

  void read(Level& level, const std::vector<std::size_t>& indices);
  /// Looks in the tiers below the one that failed.
  void recover(std::size_t i, const Level& failed);
  bool queue_for_decoding(std::size_t i, Level& level, Entry entry, const ReadResult& result);
  void set_state(std::size_t i, ChunkState state);
  void decode();
  void restore(const Piece& piece, const PagedKv& kv) const;

  Store::State& store_;
  const std::vector<Piece> pieces_;
  const Destination& destination_;
  const Device device_;
  double started_at_ = 0;
  std::map<Level*, Source> sources_;
  ReadProgress recovery_;
  std::vector<std::thread> decoders_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<ChunkState> states_;
  std::vector<Piece> served_;
  std::deque<std::size_t> undecoded_;
  u64 undecoded_bytes_ = 0;
  u64 kept_bytes_ = 0;
  u64 events_ = 0;
  bool is_stopped_ = false;
  std::exception_ptr failure_;
};

}  // namespace widelane::storage
